"""Which of a repository's files a name, a tag or an address means. The listings have the shapes of real ones."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag import DownloadError, ModelError
from edge_rag.models import gguf_names, model_files

GPT_OSS = ["eagle3-gpt-oss-20b-Q8_0.gguf", "eagle3-gpt-oss-20b-BF16.gguf", "gpt-oss-20b-mxfp4.gguf"]
GEMMA = ["gemma-4-E4B_q4_0-it.gguf", "gemma-4-E4B-it-mmproj.gguf"]
DYNAMIC = ["m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m-UD-IQ2_M.gguf", "m-MXFP4_MOE.gguf", "imatrix_unsloth.gguf"]
FOLDERS = ["mtp-m-Q8_0.gguf", "MTP/m-Q8_0.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
OTHERS = [
    *(f"{kind}-m-{{}}.gguf" for kind in ("mmproj", "mtp", "eagle3", "dflash", "dspark")),
    *("m-DFlash-{}.gguf", "m.mmproj-{}.gguf", "MTP/m-{}.gguf", "m-imatrix.gguf", "imatrix.gguf", "m-BF16.imatrix.gguf"),
]


@pytest.mark.parametrize(
    ("listing", "tag", "expected"),
    [
        (GPT_OSS, "", GPT_OSS[2:]),
        (GPT_OSS, "MXFP4", GPT_OSS[2:]),
        (GPT_OSS, "Q8_0", []),
        (GPT_OSS, GPT_OSS[0], []),
        (GEMMA, "", GEMMA[:1]),
        (GEMMA, "Q4_0", GEMMA[:1]),
        (GEMMA, "q4_0-it", GEMMA[:1]),
        (DYNAMIC, "", DYNAMIC[:1]),
        (DYNAMIC, "UD-Q4_K_XL", DYNAMIC[1:2]),
        (DYNAMIC, "q4_k_xl", DYNAMIC[1:2]),
        (DYNAMIC, "UD-IQ2_M", DYNAMIC[2:3]),
        (DYNAMIC, "MXFP4_MOE", DYNAMIC[3:4]),
        (DYNAMIC, "Q4_K", []),
        (FOLDERS, "Q8_0", FOLDERS[2:]),
        (FOLDERS, FOLDERS[3], FOLDERS[2:]),
        (FOLDERS[:3], "Q8_0", []),
        (["m-Q8_0-MTP.gguf", "m-long-name-Q8_0.gguf"], "Q8_0", ["m-long-name-Q8_0.gguf"]),
        (["m-MTP-Q8_0.gguf", "m-MTP-Q6_K.gguf"], "Q8_0", ["m-MTP-Q8_0.gguf"]),
        (["m-IQ4_XS-imatrix.gguf", "m-imatrix.gguf"], "", ["m-IQ4_XS-imatrix.gguf"]),
        (["m-BF16-Q4_0.gguf", "m-BF16.gguf"], "F16", []),
    ],
)
def test_a_tag_means_a_model(listing, tag, expected):
    assert gguf_names.choose(listing, tag) == expected


@given(st.data(), st.sets(st.sampled_from(["Q4_K_M", "Q8_0", "BF16", "MXFP4", "UD-Q4_K_XL"])), st.booleans())
def test_no_other_file_ever_changes_the_choice(data, labels, is_tagged):
    models = [f"model-with-a-long-name-{label}.gguf" for label in sorted(labels)]
    tag = data.draw(st.sampled_from(["Q4_K_M", "Q8_0", "BF16"]))
    others = [form.format(tag) for form in data.draw(st.lists(st.sampled_from(OTHERS)))]
    listing = data.draw(st.permutations(models + others))
    assert gguf_names.choose(listing, tag * is_tagged) == gguf_names.choose(models, tag * is_tagged)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hf.co/acme/m:Q8_0", "a b-Q8_0.gguf"),
        ("hf.co/acme/m:latest", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/acme/m/", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/acme/m/tree/main", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/acme/m/tree/main/Q6_K", "Q6_K/m.gguf"),
        ("https://huggingface.co/acme/m/blob/main/README.md#usage", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/acme/m/resolve/main/a%20b-Q8_0.gguf?download=true", "a b-Q8_0.gguf"),
        ("huggingface.co/acme/m?show_file_info=Q6_K%2Fm.gguf", "Q6_K/m.gguf"),
        ("hf://acme/m/Q6_K/m.gguf", "Q6_K/m.gguf"),
    ],
)
def test_an_address_is_fetched_from_the_hub_once(mock_hub, name, expected):
    files = ("m-Q4_K_M.gguf", "a b-Q8_0.gguf", "Q6_K/m.gguf", "README.md")
    mock_hub.repositories["acme/m"] = {file: file.encode() for file in files}
    assert model_files.locate(name).read_text() == expected == model_files.locate(name, offline=True).read_text()
    assert mock_hub.downloaded == [expected]


@pytest.mark.parametrize("name", ["https://example.org/acme/m", "hf.co.example.org/acme/m", "hf.co/acme/m/tree/v1"])
def test_another_site_or_revision_is_refused_with_no_request(mock_hub, name):
    with pytest.raises(ModelError, match=r"no model at|revision v1"):
        model_files.locate(name)
    assert mock_hub.requests == []


def test_only_models_are_offered(mock_hub):
    mock_hub.repositories["acme/m"] = dict.fromkeys([*GPT_OSS, "m-imatrix.gguf"], b"x")
    with pytest.raises(DownloadError, match=r"one of: MXFP4\.$"):
        model_files.locate("acme/m:Q8_0")
