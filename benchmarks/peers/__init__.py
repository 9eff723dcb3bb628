"""The programs that edge-rag is measured against."""
