"""The `acoustic` stage: turns the frames of many utterances into sound at once."""
