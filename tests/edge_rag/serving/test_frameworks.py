"""LangChain's and LlamaIndex's own OpenAI clients. The `clients` stage of .ci/full installs them."""

from typing import Literal

import pydantic
import pytest

pytestmark = pytest.mark.slow
FRANCE, BOILER = "What is the capital of France?", "Who last serviced the boiler?"


class Place(pydantic.BaseModel):
    """Looks up a city."""

    city: Literal["Paris", "Lima"]


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(responses, request):
    langchain = pytest.importorskip("langchain_openai")
    where = {"base_url": request.getfixturevalue("server").url, "api_key": "any"}
    bare, library = (
        langchain.ChatOpenAI(model=name, use_responses_api=responses, **where) for name in ("model", "edge-rag")
    )
    assert "Northgate" in library.invoke(BOILER).text
    assert "Paris" in "".join(chunk.text for chunk in bare.stream(FRANCE))
    assert bare.with_structured_output(Place).invoke(FRANCE) == Place(city="Paris")
    calling = bare.bind_tools([Place], tool_choice="Place").invoke(FRANCE)
    [call] = calling.tool_calls
    assert call["args"] == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Paris is on the Seine."}
    assert bare.invoke([FRANCE, calling, result]).usage_metadata["input_tokens"] > 40
    embeddings = langchain.OpenAIEmbeddings(check_embedding_ctx_length=False, **where)
    assert embeddings.embed_documents([FRANCE, BOILER])[1] == embeddings.embed_query(BOILER)


def test_llama_index(request):
    llms = pytest.importorskip("llama_index.llms.openai_like")
    from llama_index.core import PromptTemplate, VectorStoreIndex
    from llama_index.core.schema import TextNode
    from llama_index.embeddings.openai import OpenAIEmbedding

    where = {"api_base": request.getfixturevalue("server").url, "api_key": "any"}
    kind = {"is_chat_model": True, "is_function_calling_model": True}
    bare, library = (llms.OpenAILike(model=name, **kind, **where) for name in ("model", "edge-rag"))
    assert "Northgate" in library.complete(BOILER).text
    assert "Paris" in list(bare.stream_complete(FRANCE))[-1].text
    assert bare.structured_predict(Place, PromptTemplate(FRANCE), {"temperature": 0}) == Place(city="Paris")
    nodes = [TextNode(text=text) for text in ("The gate is blue.", "The boiler is in the cellar.")]
    index = VectorStoreIndex(nodes, embed_model=OpenAIEmbedding(model_name="edge-rag", **where))
    assert "cellar" in index.as_retriever(similarity_top_k=1).retrieve("Where is the heating?")[0].text
