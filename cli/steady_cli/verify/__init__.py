"""`steady verify`: the same requests alone and under load, against any OpenAI-compatible server."""
