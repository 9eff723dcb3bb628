"""The CPU engine beside llama.cpp."""
