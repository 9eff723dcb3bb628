import csv
import json
import re
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_rag import Cell, InputError, Library, Model, Record, extract
from edge_rag.answering.request import Request
from edge_rag.cli import main
from edge_rag.extraction import table
from edge_rag.extraction.locating import as_stated
from tests.support.documents import pdf, placed
from tests.support.ingesting import write

TEXT = "Heron: Phase 2, by Müller & Co. on 4 March 2024, ref. A-17.\nAmount payable: £1,800.00; Rabatt -12,50 € at 9:30"
TEXT += ". For November 2023, since 01/02/2022. Annulled: null.\n8. Notice\nEight weeks, or 45 days' rent."


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("müller & co", "Müller & Co"),
        ("2023-11", "November 2023"),
        ("2022-02-01", "01/02/2022"),
        ("Heron: Phase 2", "Heron: Phase 2"),
        ("Amount payable: £1,800.00", "£1,800.00"),
        ("1800", "£1,800.00"),
        ("1,800.00", "£1,800.00"),
        ("12.50 EUR", "-12,50 €"),
        ("17", "17"),
        ("45", "45 days"),
        ("8", None),
        ("Date: 2024-03-04", "4 March 2024"),
        ("9:30", "9:30"),
        *(
            (invented, None)
            for invented in ("2024-04-03", "2024-03", "800.00", "£1,850.00", "Acme & Co", "PO-17", "", "Total:")
        ),
    ],
)
def test_a_reply_is_found_as_the_document_states_it_or_not_at_all(said, expected):
    span = as_stated(json.dumps(said), TEXT)
    assert (span and TEXT[slice(*span)]) == expected


def test_a_reply_may_be_a_number_a_nested_value_or_null():
    replies = "1800.00", "1,800.00", '{\n "name": "Heron"', '["Heron"]', "null", '{"Heron": null', "true", '"Her'
    found = [(span := as_stated(said, TEXT)) and TEXT[slice(*span)] for said in replies]
    assert found == ["£1,800.00", "£1,800.00", "Heron", "Heron", None, None, None, None]


@given(st.lists(st.text(st.sampled_from("=+-@;,\"' \t\r\n1a＝"), max_size=8), min_size=2, max_size=2))
def test_no_cell_starts_a_formula_whichever_separator_a_spreadsheet_takes(texts):
    line = table.row(Record("", {"a": Cell(texts[0], texts[1], None, 0, 0), "b": None}), texts[1])
    [cells] = csv.reader([line])
    assert len(cells) == 5 and cells[1].replace("'", "").split() == texts[0].replace("'", "").split()
    for cell in (*cells, *line.split(";")[1:]):
        assert not cell.lstrip(' "').startswith(tuple("=+-@＝")) or re.fullmatch(r"-\d[\d,]*", cell)


@pytest.fixture
def asked(monkeypatch):
    """The prompts that a stand-in for the model was given. It copies what follows the field's name, or invents."""
    prompts = []

    def reply(request, messages, *_, **__):
        prompts.append(prompt := messages[-1].content)
        field = re.search(r"Extract the (\w+)", prompt)[1]
        return json.dumps((re.findall(rf"{field.title()} is (.+?)\.$", prompt, re.M) or ["Acme Ltd"])[0])

    monkeypatch.setattr(Request, "write", reply)
    monkeypatch.setattr(Request, "chance", lambda *_: 0.01)
    return prompts


@pytest.fixture
def bills(tmp_path):
    filler = "\n\n".join(f"Clause {n} says that the tenant keeps room {n} clean and dry. " * 6 for n in range(30))
    files = {
        "a.pdf": pdf(placed(72, 700, "Supplier is Oak Ltd."), placed(72, 700, "Total is 90.50.")),
        "b.txt": 'Supplier is =HYPERLINK("x"), Łódź.\n',
        "long.txt": f"Supplier is Elm Ltd.\n\n{filler}\n\nTotal is 12,000.\n\n{filler.replace('room', 'hall')}",
    }
    return write(tmp_path / "bills", files)


def test_cells_are_spans_with_places_and_a_stopped_run_resumes(random_model, asked, bills):
    with Library() as library, Model(random_model, context=4096) as model:
        library.ingest(bills)
        cancel, events = threading.Event(), []
        records = extract(library, model, ["supplier", "total"], cancel=cancel)
        first = next(records)
        cancel.set()
        assert list(records) == [] and len(asked) == 2

        records = list(extract(library, model, ["supplier", "total"], progress=events.append))
        assert records[0] == first and len(asked) == 6 and max(map(len, asked)) < 3500
        assert [event.done for event in events] == list(range(7))
        assert [[cell and cell.text for cell in each.cells.values()] for each in records] == [
            ["Oak Ltd", "90.50"],
            ['=HYPERLINK("x"), Łódź', None],
            ["Elm Ltd", "12,000"],
        ]
        assert [cell.page for cell in first.cells.values()] == [1, 2]
        for record in records:
            for cell in filter(None, record.cells.values()):
                assert library.text(record.path, cell.start, cell.end) == cell.text

        (write(bills, {"b.txt": "Total is 7.\n"}) / "a.pdf").unlink()
        assert [each.cells["total"].text for each in extract(library, model, "total")] == ["7", "12,000"]
        assert len(asked) == 7
        for fields, paths in ([], ()), (["a", " a"], ()), ([" "], ()), ({"a": "x" * 400}, ()), (["a"], ["*.doc"]):
            with pytest.raises(InputError):
                extract(library, model, fields, paths)


def test_a_value_that_the_model_doubts_needs_the_texts_own_label(random_model, tmp_path, monkeypatch):
    said = {"order number": "A-1", "invoice number": "A-1", "date": "2025-03", "due date": "2025-03"}
    monkeypatch.setattr(Request, "write", lambda *_, opening, **__: json.dumps(said[opening[2:-2]]))
    monkeypatch.setattr(Request, "chance", lambda *_: 0.4)
    with Library() as library, Model(random_model) as model:
        library.ingest(write(tmp_path, {"a.txt": "Thank you for your order.\nInvoice number: A-1\nFor March 2025"}))
        [record] = extract(library, model, list(said))
    assert [cell and cell.text for cell in record.cells.values()] == [None, "A-1", "March 2025", None]


def test_the_command_gives_csv_and_json(random_model, asked, bills, capsys, monkeypatch):
    def run(*arguments):
        status = main(["extract", "--model", str(random_model), "-f", "supplier,total=due, with tax", *arguments])
        return status, *capsys.readouterr()

    monkeypatch.chdir(write(bills, {"broken.pdf": b"%PDF-1.7"}))
    status, out, err = run(".")
    assert status == 3 and "broken.pdf" in err and "total (due, with tax)" in asked[-1]
    assert (rows := list(csv.reader(out.splitlines())))[:3] == [
        ["file", "supplier", "total", "supplier (place)", "total (place)"],
        ["a.pdf", "Oak Ltd", "90.50", "page 1", "page 2"],
        ["b.txt", '\'=HYPERLINK("x"), Łódź', "", "line 1", ""],
    ]
    for _ in range(2):  # the second finds the first's table in the folder
        assert "Wrote 3 rows" in run(".", "-o", "table.csv")[2]
    assert list(csv.reader((bills / "table.csv").read_text("utf-8-sig").splitlines())) == rows
    [record] = json.loads(run("--path", "b.*", "--json")[1])
    assert (record["cells"]["supplier"]["text"][0], record["cells"]["total"]) == ("=", None)
    assert [run(*each)[0] for each in (["-o", "a.pdf"], ["-o", "no/t.csv"], ["--path", "*.doc"])] == [2, 1, 1]


@pytest.mark.slow
def test_a_real_model_fills_what_is_stated_and_nothing_else(tmp_path):
    from benchmarks.extraction.samples import FIELDS, SAMPLES

    with Library() as library, Model("HuggingFaceTB/SmolLM3-3B", head="dense") as model:
        library.ingest(write(tmp_path, {"0417.txt": SAMPLES["0417.txt"][0]}))
        [record] = extract(library, model, FIELDS)
    assert tuple(cell and cell.text.lstrip("£") for cell in record.cells.values()) == SAMPLES["0417.txt"][1]
