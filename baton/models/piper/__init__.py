"""Piper voices: small speech models in one ONNX file."""
