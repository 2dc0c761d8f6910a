"""What families share inside vLLM."""
