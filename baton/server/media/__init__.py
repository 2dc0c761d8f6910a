"""Fetches a request's media, decodes pictures and sound, and encodes the answers."""
