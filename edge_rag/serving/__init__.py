"""edge-rag for other programs: an OpenAI-compatible server, and an MCP server. Both use only the public API."""
