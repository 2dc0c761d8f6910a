"""Qwen3-TTS: a talker writes each frame's first code, a predictor the others, and a causal codec makes the sound."""
