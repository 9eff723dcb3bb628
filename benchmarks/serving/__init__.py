"""The OpenAI-compatible server: what it adds to a first token, and how it bears many clients."""
