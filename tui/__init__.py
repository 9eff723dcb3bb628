"""The chat app. It uses only what `edge_rag` exports."""
