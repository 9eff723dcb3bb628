"""How long work reports on itself: with the runtime's events, so that one callback hears of everything."""

from edge_rag.runtime import Progress, ProgressCallback, counter, format_size, notify

__all__ = ["Progress", "ProgressCallback", "counter", "format_size", "notify"]
