"""The second engine: llama.cpp, through llama-cpp-python, for the GGUF files that the native engine cannot run."""
