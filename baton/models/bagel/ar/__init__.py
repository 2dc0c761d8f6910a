"""BAGEL inside vLLM."""
