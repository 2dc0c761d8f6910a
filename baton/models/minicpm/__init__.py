"""MiniCPM-V 4.6, on vLLM's own class."""
