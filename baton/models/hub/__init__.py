"""Finds checkpoints, in a folder or on the model hub, and fetches them."""
