"""Whisper in the `ar` stage."""
