"""Z-Image: Qwen3 reads the prompt, and a transformer of one stream draws from its hidden states."""
