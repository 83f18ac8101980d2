"""OpenAI's API, with the extra fields that vLLM's clients send."""
