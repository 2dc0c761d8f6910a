"""Qwen3-TTS inside vLLM."""
