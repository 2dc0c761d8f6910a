"""Starts or joins a Ray cluster, and deploys the stages on it."""
