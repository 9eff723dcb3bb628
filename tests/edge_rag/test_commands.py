import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag import Progress
from edge_rag.cli import progress_display
from edge_rag.cli.output import printable

STATS = {
    *("prompt_tokens", "restored_tokens", "generated_tokens", "first_token_s", "prefill_tokens_per_s"),
    *("decode_tokens_per_s", "peak_memory_bytes", "engine", "kernels"),
}


def test_ask_ingests_answers_and_lists_sources(run_command, notes, real_model_folder):
    result = run_command("ask", "Who serviced the boiler?", "--docs", notes, "--model", real_model_folder)
    assert result.returncode == 0, result.stderr
    answer, sources = result.stdout.split("\nSources:\n")
    assert "Northgate" in answer
    assert sources.startswith("  [1] ") and "boiler.txt" in sources.splitlines()[0]
    assert "serviced by Northgate Heating" in sources.splitlines()[1]


def test_ask_as_json_with_a_file_that_is_skipped(run_command, random_model, tmp_path):
    (tmp_path / "notes.jsonl").write_text('{"_id": "n7", "title": "Keys", "text": "The key is under the mat."}\n')
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.7 and nothing more")
    result = run_command("ask", "Where?", "--docs", tmp_path, "--model", random_model, "--max-tokens", 3, "--json")
    assert result.returncode == 3 and "broken.pdf" in result.stderr
    answer = json.loads(result.stdout)
    assert answer["answer"] and answer["declined"] is False and answer["stats"].keys() >= STATS
    [source] = answer["sources"]
    assert (Path(source["path"]).name, source["id"], source["page"]) == ("notes.jsonl", "n7", None)
    assert "under the mat" in source["text"]
    assert "stopped at 3 tokens" in answer["notices"][0] and answer["notices"][0] in result.stderr


def test_ask_cites_the_page_of_a_pdf(run_command, random_model, shared_data):
    expected = map(json.loads, (shared_data / "documents/expected.jsonl").read_text("utf-8").splitlines())
    name, phrase, page = next(
        (entry["file"], phrase, page)
        for entry in expected
        for phrase, page in entry.get("page", {}).items()
        if page > 1 and entry["outcome"] == "text"
    )
    pdf = shared_data / "documents" / name
    result = run_command("ask", phrase, "--docs", pdf, "--model", random_model, "--max-tokens", 1)
    assert f"{name}, page {page}" in result.stdout


def test_generate_takes_every_model_option(run_command, random_model):
    options = "--raw --quantize q8 --kv-type q8 --memory 2GB --threads 1 --context 64 --max-tokens 5 --temperature 1.5"
    options += " --top-k 50 --top-p 0.9 --min-p 0.01 --repetition-penalty 1.1 --offline --no-speculate --json --seed"
    first, again, other = (
        json.loads(run_command("generate", "Hello", "--model", random_model, *options.split(), seed).stdout)
        for seed in (1, 1, 2)
    )
    assert first["text"] == again["text"] != other["text"]
    assert first["stats"].keys() >= STATS and first["stats"]["generated_tokens"] == 5


def test_doctor_describes_the_machine_and_creates_nothing(run_command, home):
    result = run_command("doctor", "--json")
    findings = json.loads(result.stdout)
    assert (result.returncode, findings["problems"]) == (0, [])
    assert findings["kernels"] in findings["kernel_levels"]
    assert list(home.iterdir()) == []


def test_doctor_finds_a_damaged_library(run_command, notes_library):
    assert "(sound)" in run_command("doctor").stdout
    whole = notes_library.read_bytes()
    notes_library.write_bytes(whole[: len(whole) // 2])
    result = run_command("doctor")
    assert result.returncode == 1 and "Problem: " in result.stdout


@given(st.text(st.characters(max_codepoint=0xFF)))
def test_no_control_code_reaches_the_terminal(text):
    assert all(c.isprintable() or c in "\n\t\xa0\xad" for c in printable(text))


def test_ordinary_text_is_printed_as_it_is():
    assert printable("ไทย 👩‍👩‍👧 [b]x[/b]\r\n\x1b[2J") == "ไทย 👩‍👩‍👧 [b]x[/b]\n\\x1b[2J"


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress_display, "monotonic", lambda: now[0])
    return now


def test_progress_in_a_log_gives_rate_and_time_left_now_and_then(clock, capsys):
    with progress_display.ProgressDisplay() as display:
        for second in range(11):
            clock[0] = second
            display(Progress("download", "Fetching", second * 2_000_000, 20_000_000, "bytes"))
    assert capsys.readouterr().err == "Fetching  10% 2.00MB/s, 00:09 left\nFetching  60% 2.00MB/s, 00:04 left\n"


def test_progress_on_a_terminal_stays_on_one_line_and_is_wiped(clock, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress_display, "_columns", lambda: 60)
    with progress_display.ProgressDisplay() as display:
        for second in range(3):
            clock[0] = second
            display(Progress("ingest", "Reading \x1b[2J\n" + "x" * 200, second, 10, "chunks"))
    *_, bar, wipe, rest = capsys.readouterr().err.split("\r")
    assert len(bar) <= 60 and bar.endswith("1.00 chunks/s, 00:08 left") and "\x1b" not in bar
    assert (wipe, rest) == (" " * 60, "")
