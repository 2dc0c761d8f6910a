"""`/v1/realtime`: a spoken conversation over a WebSocket, through transcription, chat and speech."""
