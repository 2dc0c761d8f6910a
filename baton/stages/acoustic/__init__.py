"""The `acoustic` stage: a vocoder that decodes an engine's frames, or a synthesiser that speaks by itself."""
