"""Whisper, on vLLM's own class, decoded by its authors' rules."""
