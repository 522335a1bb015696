"""vLLM's own routes. Its extra fields on OpenAI's routes are in `openai`."""
