"""What a newcomer tries first."""

import json

from edge_rag import Library


def test_a_file_in_the_library_is_pinned_by_its_name(run_command, notes_library, notes, random_model, tmp_path):
    pinned = run_command("pin", "boiler.txt", "--model", random_model, "--json")
    assert json.loads(pinned.stdout)["path"] == str(notes / "boiler.txt")

    (tmp_path / "boiler.txt").write_text("Another boiler.")
    with Library() as library:
        library.ingest(tmp_path / "boiler.txt")
    assert "2 files are called boiler.txt" in run_command("ask", "When?", "--pin", "boiler.txt").stderr


def test_a_question_without_quotes_is_told_to_have_them(run_command):
    result = run_command("ask", "What", "is", "this?")
    assert result.returncode == 2 and "in quotes" in result.stderr


def test_status_gives_one_line_to_many_files_with_one_fault(run_command, tmp_path):
    for number in range(12):
        (tmp_path / f"{number}.docx").write_bytes(b"PK\x03\x04 cut short")
    with Library() as library:
        assert len(library.ingest(tmp_path).failed) == 12
    (line,) = [line for line in run_command("status").stdout.splitlines() if line.startswith("Failed")]
    assert "and 9 more" in line


def test_doctor_names_the_model_in_the_settings(run_command):
    assert "acme/model" in run_command("doctor", env={"EDGE_RAG_MODEL": "acme/model"}).stdout


def test_status_says_when_the_library_is_not_there(run_command, notes_library, tmp_path):
    assert "not made yet" in run_command("status", "--library", tmp_path / "typo.db").stdout
    assert "not made yet" not in run_command("status").stdout
