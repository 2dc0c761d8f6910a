"""The `ar` stage: a stock vLLM engine in a Ray actor."""
