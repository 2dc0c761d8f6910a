"""Chat, completions, embeddings, tokens and transcripts, through vLLM's own serving code."""
