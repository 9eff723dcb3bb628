"""Named fields from many documents, as a table."""
