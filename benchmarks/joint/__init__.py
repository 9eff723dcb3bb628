"""The whole of edge-rag beside another stack."""
