"""C++ SIMD kernels: `_engine` runs language models and `_search` ranks codes."""
