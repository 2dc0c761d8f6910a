"""Clips of sound, as a request brings them or as the configuration names them."""
