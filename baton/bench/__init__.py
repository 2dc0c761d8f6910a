"""Benchmarks. Each row is a ratio of two figures measured in the same run."""
