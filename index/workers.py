"""The threads that run the embedder and the reranker, each on one text at a time.

Every thread has buffers of its own, so their number is bounded: the memory that a library takes is planned without
knowing the machine's cores.
"""

from concurrent.futures import ThreadPoolExecutor

from edge_rag.kernels_cpu.cpus import usable_cpus

_MOST_INGESTING = 16
_MOST_SEARCHING = 4


def ingesting_threads() -> int:
    return min(usable_cpus(), _MOST_INGESTING)


def for_ingesting(threads: int | None = None) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads or ingesting_threads(), "edge-rag-embed")


def for_searching(threads: int | None = None) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads or min(usable_cpus(), _MOST_SEARCHING), "edge-rag-search")
