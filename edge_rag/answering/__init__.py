"""The steps between a question and a cited answer. `edge_rag.chat` puts them together."""
