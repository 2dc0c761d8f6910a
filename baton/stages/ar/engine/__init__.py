"""Starts vLLM's engine: its arguments, its loader of weights, and its statistics."""
