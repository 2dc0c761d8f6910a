"""Moves rows of a paged cache from a vLLM engine into another process, over NIXL. Knows no model."""
