"""How often `extract` fills a cell rightly."""
