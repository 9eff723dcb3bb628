from contextlib import ExitStack, closing

import pytest

from edge_rag.runtime.llama.engine import LlamaEngine
from edge_rag.runtime.llama.instance import Options
from edge_rag.runtime.llama.model_file import open_model_file


@pytest.fixture
def load():
    with ExitStack() as engines:

        def load(path, context=512, **options):
            options["flash_attention"] = int(options.get("kv_type") == "q8")
            return engines.enter_context(closing(LlamaEngine(open_model_file(path), Options(context, **options))))

        yield load
