from contextlib import ExitStack, closing

import pytest

from edge_rag.runtime.llama.engine import LlamaEngine
from edge_rag.runtime.llama.instance import Options
from edge_rag.runtime.llama.model_file import open_model_file


@pytest.fixture
def load():
    with ExitStack() as engines:

        def load(path, context=512, **options):
            return engines.enter_context(closing(LlamaEngine(open_model_file(path), Options(context, **options))))

        yield load
