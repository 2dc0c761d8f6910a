"""MammothModa2 inside vLLM."""
