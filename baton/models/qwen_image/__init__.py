"""Qwen-Image and its editors: Qwen2.5-VL reads the request, and a transformer of two streams draws."""
