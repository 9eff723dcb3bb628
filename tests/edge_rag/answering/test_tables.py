"""Queries over whole tables, against sums worked out here."""

import random
import sqlite3

import pytest

from edge_rag import Chat, Library, Model
from edge_rag.answering import judge, table
from edge_rag.answering.table import Table
from edge_rag.runtime import Prompt

_RANDOM = random.Random(1)
ROWS = [
    (
        f"2025-{1 + n // 28:02}-{1 + n % 28:02}",
        _RANDOM.choice(["Ann Roe", "Bo Lin", "Zoë O'Day"]),
        _RANDOM.randint(1, 999),
    )
    for n in range(200)
]
HEADER = 'Date,Who,"Cost; DROP TABLE t",Order\n'


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sheets")
    lines = [f"{day},{who},£{cost}.50,{n}\n" for n, (day, who, cost) in enumerate(ROWS)]
    total = f"Total,,£{sum(cost + 0.5 for *_, cost in ROWS):.2f},\n"
    (folder / "expenses.csv").write_text(HEADER + "".join(lines) + total, "utf-8")
    with Library(folder / "library.db") as opened:
        opened.ingest(folder / "expenses.csv")
        yield opened


def costs(name=""):
    return [cost + 0.5 for _, who, cost in ROWS if name in who]


def ask(library, script, query, question="How much was spent in total?"):
    script.reply = lambda message: query.replace("COST", "cost_drop_table_t") if "rows, such as" in message else "Some."
    return Chat(library, script.model).ask(question)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT SUM(COST) FROM t;", f"£{sum(costs()):,.2f}"),
        ("SELECT SUM(COST) FROM t WHERE who = 'ann';", f"£{sum(costs('Ann')):,.2f}"),
        ("SELECT COUNT(*) FROM t WHERE who = 'Zoe O''Day';", str(len(costs("Zoë")))),
        (
            "SELECT COUNT(*) FROM t WHERE who != 'Bo' AND COST > 500;",
            str(sum(c > 499 and "Bo" not in w for _, w, c in ROWS)),
        ),
        ("SELECT COUNT(*) FROM t WHERE date LIKE '2025-02%';", "28"),
        ("SELECT MAX(COST) FROM t;", f"£{max(costs()):.2f}"),
        ("SELECT who FROM t ORDER BY COST ASC LIMIT 1;", min(ROWS, key=lambda row: row[2])[1]),
        ("SELECT date FROM t WHERE id = (SELECT id FROM t WHERE the_order = 6) + 1;", ROWS[7][0]),
        (
            "SELECT (SELECT COST FROM t WHERE id = 1) - (SELECT COST FROM t WHERE id = 2);",
            f"£{abs(costs()[0] - costs()[1]):.2f} (£{costs()[0]:.2f} less £{costs()[1]:.2f})",
        ),
    ],
)
def test_a_query_is_computed_over_every_row_but_the_total(library, script, query, expected):
    result, working, *_ = ask(library, script, query).text.split("\n")
    assert result.removeprefix("-") == expected
    assert "of the 200 rows in expenses.csv: SELECT" in working


def test_the_rows_that_went_into_it_are_cited(library, script):
    answer = ask(library, script, "SELECT SUM(COST) FROM t WHERE date < '2025-01-04';")
    assert [answer.sources[one.source].row for one in answer.citations] == [2, 2, 3, 4]


def test_a_query_that_leaves_out_a_condition_is_not_supported(library, script):
    question = "How much did Ann spend in total?"
    assert not ask(library, script, "SELECT SUM(COST) FROM t;", question).citations[0].supported
    assert ask(library, script, "SELECT SUM(COST) FROM t WHERE who = 'Ann';", question).citations[0].supported


def test_without_a_result_the_answer_says_how_little_was_read(library, script):
    answer = ask(library, script, "SELECT SUM(COST) FROM t WHERE who = 'Nobody';")
    assert answer.text == "Some." and "of the 200 rows in expenses.csv were read" in answer.notices[0]


def test_a_table_over_the_limit_is_not_computed_with(library, script, monkeypatch):
    monkeypatch.setattr(table, "MOST_CELLS", 100)
    assert "Only part of expenses.csv was read" in ask(library, script, "SELECT SUM(COST) FROM t;").notices[0]


def test_a_query_can_neither_write_nor_run_for_long(library, monkeypatch):
    held = Table(library.rows(library.files()[0]))
    with pytest.raises(sqlite3.Error, match="readonly"):
        held.run("DELETE FROM t")
    monkeypatch.setattr(table, "_PATIENCE_S", 0)
    with pytest.raises(sqlite3.Error, match="interrupted"):
        held.run("SELECT COUNT(*) FROM t a, t b, t c, t d")


def test_whatever_a_model_writes_under_the_grammar_is_a_query_of_the_real_columns(library, random_model, monkeypatch):
    monkeypatch.setattr(judge, "is_able", lambda request: True)
    with Model(random_model, context=4096) as model:
        grammars, run = [], model.session.run
        model.session.run = lambda prompt, **options: grammars.append(options.get("grammar")) or run(prompt, **options)
        Chat(library, model).ask("How much was spent in total?", max_tokens=1)
        held, ran = Table(library.rows(library.files()[0])), 0
        for seed in range(40):
            query = "".join(run(Prompt("?"), grammar=grammars[0], temperature=5, seed=seed, max_tokens=300))
            if query.endswith(";") and "\0" not in query:
                held.run(query)
                ran += 1
    assert ran >= 5


MARKS = "Who,Grade,Cost,Day\nSmith,A+,9,05/01/2024\nSmithson,A,100,01/12/2025\nLee,A-,100,02/03/2024\nLee,B,-5,,late\n"


@pytest.mark.parametrize(
    ("query", "result", "is_sure"),
    [
        ("SELECT COUNT(*) FROM t WHERE grade = 'A+';", "1", True),
        ("SELECT SUM(cost) FROM t WHERE who = 'smith';", "9", True),
        ("SELECT COUNT(*) FROM t WHERE cost < '£20';", "2", True),
        ("SELECT COUNT(*) FROM t WHERE cost > 100;", "0", True),
        ("SELECT who FROM t ORDER BY cost DESC LIMIT 1;", "Smithson; Lee", True),
        ("SELECT SUM(cost) FROM t GROUP BY who;", "Lee: 95; Smith: 9; Smithson: 100", True),
        ("SELECT who FROM t ORDER BY day DESC LIMIT 1;", "Smith", False),
    ],
)
def test_a_ragged_table_with_ties_and_like_names(tmp_path, script, query, result, is_sure):
    (tmp_path / "marks.csv").write_text(MARKS)
    with Library(tmp_path / "library.db") as library:
        library.ingest(tmp_path / "marks.csv")
        answer = ask(library, script, query)
    assert (answer.text.split("\n")[0], answer.citations[0].supported) == (result, is_sure)


def test_a_name_that_no_row_has_is_not_ignored(library, script):
    assert not ask(library, script, "SELECT SUM(COST) FROM t;", "What did Zed spend in total?").citations[0].supported
