"""MammothModa2: Qwen2.5-VL writes a grid of tokens, and their hidden states condition a diffusion transformer."""
