"""The benchmarks themselves. Each file measures a few related rows."""
