"""What MiniCPM-V adds to vLLM's own class."""
