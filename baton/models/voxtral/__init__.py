"""Voxtral TTS: a backbone and a flow-matching solver write frames of codes, and a codec turns them into sound."""
