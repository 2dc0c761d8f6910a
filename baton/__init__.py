"""Baton: an inference server for models that answer in stages."""
