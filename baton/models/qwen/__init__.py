"""Qwen's tokenizer, and its resizing of pictures, which several families share."""
