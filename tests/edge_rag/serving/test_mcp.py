"""The official client against the real process, over standard input and output."""

import asyncio
import csv
import datetime
import io
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager, closing

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp import Client, StdioServerParameters

from edge_rag import InputError, Library
from edge_rag.serving import tables
from edge_rag.serving.tables import Tables
from tests.edge_rag.test_privacy import WATCHED_COMMAND
from tests.support.app_fixtures import NOTES
from tests.support.documents import pdf, placed, separated, workbook

COSTS = [
    ["Item", "Day", 'Cost "net"', "Share"],
    ["Rent", datetime.date(2025, 3, 1), (1150, "£#,##0.00"), (0.5, "0%")],
    ["Water", datetime.date(2025, 4, 1), (30.5, "£#,##0.00"), (0.25, "0%")],
    ["Gas", datetime.date(2025, 5, 1), "disputed", (0.25, "0%")],
    ["Total", None, (1180.5, "£#,##0.00"), (1, "0%")],
]
LOG = "".join(f"Entry {number} says that the gate was shut.\n" for number in range(1, 701))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    place = tmp_path_factory.mktemp("documents")
    (place / "old").mkdir()
    for name, text in (NOTES | {"log.txt": LOG, "old/garden.txt": "The roses were pruned."}).items():
        (place / name).write_text(text)
    (place / "costs.xlsx").write_bytes(workbook(Costs=COSTS))
    (place / "guide.pdf").write_bytes(
        pdf(*(placed(72, 400, f"The {word} room is here.") for word in ("red", "blue", "tan")))
    )
    with Library(place.with_suffix(".db")) as library:
        library.ingest(place)
        library.rerank("So that it is", ["on disk."])
    (place / "unread.txt").write_text("This was never ingested.")
    return place


@asynccontextmanager
async def connected(folder, *options, first=""):
    """The process ends at once if it looks up a name or connects."""
    arguments = ["-c", first + WATCHED_COMMAND, "mcp", "--library", str(folder.with_suffix(".db")), *map(str, options)]
    async with Client(StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))) as client:

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            if result.is_error:
                return result.content[0].text
            assert json.loads(result.content[0].text) == result.structured_content
            return result.structured_content

        yield client, call


async def test_the_library_is_searched_read_listed_and_queried_with_no_language_model(folder):
    before = folder.with_suffix(".db").read_bytes()
    async with connected(folder, "--model", folder / "missing.gguf") as (client, call):
        hints = {tool.name: tool.annotations.read_only_hint for tool in (await client.list_tools()).tools}
        assert hints == dict.fromkeys(("search", "read", "list_documents", "query_table", "ask"), True)

        [best] = (await call("search", query="Who serviced the boiler?", limit=1))["passages"]
        assert (best["path"], best["text"]) == (str(folder / "boiler.txt"), NOTES["boiler.txt"].strip())
        assert (await call("search", query="boiler", paths=["*.pdf"]))["passages"][0]["path"].endswith("guide.pdf")
        assert await call("search", query="boiler", modified_before="2001-01-01") == {"passages": []}

        assert (await call("read", path="guide.pdf", first_page=2))["text"] == "The blue room is here."
        lines = (await call("read", path="log.txt", first_line=300, last_line=340))["text"]
        assert "Entry 300 " in lines and "Entry 340 " in lines and len(lines) < 4000
        first = await call("read", path="log.txt")
        second = await call("read", path="log.txt", start=first["next_start"])
        assert (first["text"] + second["text"]).strip() == LOG.strip() and "next_start" not in second

        page = await call("list_documents", limit=4)
        rest = await call("list_documents", start=page["next_start"])
        assert page["total"] == len({each["path"] for each in page["documents"] + rest["documents"]}) == 7

        described = (await call("query_table", path="costs.xlsx"))["tables"]
        assert [(table["name"], table["rows"]) for table in described] == [("t1", 3), ("t1_totals", 1)]
        sql = """SELECT sum("Cost ""net\"\""), max(`Cost "net"`), sum(share) FROM t1 WHERE Day > '2025-02'"""
        assert (await call("query_table", path="costs.xlsx", sql=sql))["rows"] == [[1180.5, 1150, 1]]

        for tool, arguments, complaint in [
            ("read", {"path": str(folder / "unread.txt")}, "holds no document"),
            ("read", {"path": "~\0"}, "holds no document"),
            ("read", {"path": "garden.txt"}, "2 documents are called"),
            ("read", {"path": "guide.pdf", "first_page": 9}, "The last page with any is 3"),
            ("read", {"path": "log.txt", "first_page": 1}, "no page numbers"),
            ("search", {"query": "a", "limit": 0}, "limit"),
            ("query_table", {"path": "boiler.txt"}, "has no table"),
            ("query_table", {"path": "costs.xlsx", "sql": 'SELECT sum("Cots") FROM t1'}, "no such column: Cots"),
            ("ask", {"question": "Who serviced the boiler?"}, "missing.gguf"),
        ]:
            assert complaint in await call(tool, **arguments)
    assert folder.with_suffix(".db").read_bytes() == before


@pytest.fixture(scope="module")
def packed_home():
    return os.environ["EDGE_RAG_HOME"]  # the session's, where the real model is packed once


async def test_asking_cites(folder, real_options, packed_home, monkeypatch):
    monkeypatch.setenv("EDGE_RAG_HOME", packed_home)
    async with connected(folder, *real_options) as (_, call):
        answer = await call("ask", question="Who last serviced the boiler?")
    cited = answer["sentences"][0]
    assert (
        "Northgate" in answer["answer"] and "Northgate" in cited["quotation"] and cited["path"].endswith("boiler.txt")
    )


# The first question waits to be cancelled before it begins, and each one's end is written down.
SPY = """
import edge_rag, pathlib
ask, ends = edge_rag.Chat.ask, pathlib.Path({!r})

def spy(chat, question, cancel, **options):
    if not ends.exists():
        ends.touch()
        options["progress"](edge_rag.Progress("wait", "Waiting"))
        cancel.wait(60)
    answer = ask(chat, question, cancel=cancel, **options)
    with ends.open("a") as file:
        print(question, answer.stop_reason == "cancelled", file=file)
    return answer

edge_rag.Chat.ask = spy
"""


async def test_a_question_reports_progress_and_can_be_cancelled(folder, random_model, tmp_path):
    is_waiting, ends = asyncio.Event(), tmp_path / "ends"

    async def hear(progress, total, message):
        if message == "Waiting":
            is_waiting.set()

    async with connected(folder, "--model", random_model, "--max-tokens", 2, first=SPY.format(str(ends))) as (
        client,
        call,
    ):
        asking = asyncio.create_task(client.call_tool("ask", {"question": "Which boiler?"}, progress_callback=hear))
        await asyncio.wait([asking, asyncio.create_task(is_waiting.wait())], return_when=asyncio.FIRST_COMPLETED)
        assert asking.cancel()
        assert "answer" in await call("ask", question="Which tomatoes?")
    assert sorted(ends.read_text().splitlines()) == ["Which boiler? True", "Which tomatoes? False"]


@pytest.mark.slow
def test_it_ends_when_it_is_told_to_though_its_input_is_open():
    with subprocess.Popen(
        [sys.executable, "-m", "edge_rag", "mcp"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["id"] == 1
        process.terminate()
        assert process.wait(60) != 0


def loaded(tmp_path, name, data):
    (path := tmp_path / name).write_bytes(data)
    with Library() as library:
        library.ingest(path)
        return closing(Tables(library.rows(str(path))))


def test_sql_only_reads_and_is_bounded(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "PATIENCE_S", 0.1)
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT"
    with Library(folder.with_suffix(".db")) as library, closing(Tables(library.rows(str(folder / "costs.xlsx")))) as db:
        for sql in (
            "DELETE FROM t1",
            "CREATE TEMP TABLE a (b)",
            f"ATTACH '{tmp_path / 'a.db'}' AS a",
            f"VACUUM INTO '{tmp_path / 'a.db'}'",
            "PRAGMA writable_schema = 1",
            "SELECT 1; DROP TABLE t1",
            "SELECT zeroblob(1e9)",
            "SELECT '\0\ud800'",
            f"{endless} count(*) FROM n",
        ):
            with pytest.raises(InputError, match=r"The query (failed|took over)"):
                db.query(sql)
        monkeypatch.setattr(tables, "PATIENCE_S", 60)
        assert (len((cut := db.query(f"{endless} i FROM n")).rows), cut.is_cut) == (200, True)
        sql = """SELECT count(*), max("Cost ""net"" (text)"), '"a"', x'ff', 1e999 FROM t1 -- it's "so\""""
        assert db.query(sql).rows == [[3, "disputed", '"a"', "ff", "inf"]]
    assert not list(tmp_path.iterdir())


def test_a_merged_number_counts_once_and_odd_headers_stay_apart(tmp_path):
    rows = [["Room", "Fee", "fee", "_place"], ["Red", 100, 1, "a"], ["Blue", None, 2, "b"], ["Tan", 50, 3, "c"]]
    book, file = openpyxl.load_workbook(io.BytesIO(workbook(Fees=rows))), io.BytesIO()
    book.active.merge_cells("B2:B3")
    book.save(file)
    with loaded(tmp_path, "fees.xlsx", file.getvalue()) as db:
        assert db.described[0].columns == ["Room", "Fee", "fee 2", "_place 2", "_place"]
        assert db.query('SELECT sum(Fee), count(Fee), sum("fee 2") FROM t1').rows == [[150, 2, 6]]


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from(["Rent", "Gas"]), st.integers(10**5, 10**6)), min_size=2, max_size=9, unique=True
    )
)
def test_sums_by_group_are_pythons(tmp_path, rows):
    text = separated([("Item", "Cost"), *((item, f"£{cost:,}") for item, cost in rows)], quoting=csv.QUOTE_ALL)
    with loaded(tmp_path, "costs.csv", text.encode()) as db:
        sums = dict(db.query("SELECT Item, sum(Cost) FROM t1 GROUP BY Item").rows)
    assert sums == {item: sum(cost for other, cost in rows if other == item) for item, _ in rows}
