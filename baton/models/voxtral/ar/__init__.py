"""Voxtral TTS inside vLLM."""
