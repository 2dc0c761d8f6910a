"""Chat and text completions, through vLLM's own serving code."""
