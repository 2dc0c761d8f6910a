"""Processes and devices: Ray Serve deployments, their schedulers, and vLLM's CPU platform."""
