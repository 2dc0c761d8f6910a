"""`/v1/responses`, on the pipelines of chat and drawing. Nothing is stored."""
