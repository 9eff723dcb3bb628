"""A passage is found in the user's own words: another language, a slip of typing, or the name of a function."""

import pytest

from edge_rag import Library
from edge_rag.index import Filter, Store
from edge_rag.models import search_models
from tests.index.stand_in import document, prose
from tests.support.ingesting import write

NOTES = {
    "a": "No pets may be kept in the flat without the landlord's written consent.",
    "b": "The washing machine has a warranty of three years from the day of delivery.",
    "c": "Die Mülltonnen werden jeden Donnerstag geleert und müssen am Vorabend an der Straße stehen.",
    "d": "La biblioteca abre a las nueve de la mañana y cierra los lunes.",
    "e": "牙医的预约是在三月五日下午两点。",
    "f": "The oak flooring in the hall was laid by Marten in 2019.",
    "g": "The train to the airport leaves every twenty minutes from platform four.",
    "h": "We return the library of sound effects to the studio when it is open.",
}


@pytest.fixture(scope="module")
def notes(real_embedder, tmp_path_factory):
    with Store(tmp_path_factory.mktemp("notes") / "library.db", lambda _: real_embedder) as store:
        list(store.add_all(document(name, text) for name, text in NOTES.items()))
        yield store


@pytest.fixture(scope="module")
def reranker():
    return search_models.load_reranker(offline=False, progress=None)


@pytest.mark.parametrize(
    ("query", "path"),
    [
        ("Can I have a dog?", "a"),
        ("washng machine warrenty", "b"),
        ("¿Cuánto dura la garantía de la lavadora?", "b"),
        ("On which day are the rubbish bins emptied?", "c"),
        ("When is my dentist's appointment?", "e"),
        ("Wie oft fährt der Zug zum Flughafen?", "g"),
        ("图书馆几点开门？", "d"),
    ],
)
def test_a_note_is_found_in_other_words_with_and_without_the_reranker(notes, reranker, query, path):
    for hits in (notes.search(query), notes.search(query, reranker=reranker)):
        assert hits[0].path == path
        assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)


def test_the_english_reranker_judges_only_english_passages(notes, reranker):
    hits = notes.search("When does the library open?", 8, reranker=reranker)
    assert {hit.path for hit in hits if hit.relevance is None} == set("cde")
    assert {hit.path for hit in hits[:2]} == set("dh")


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("the warrenty of the washing machnie", "the warranty of the washing machine"),
        ("Which platfrom for the airpot?", "Which platform for the airport?"),
        ("Was there any flooding in the hall?", None),
        ("What did Martin lay?", None),
        ("warrenty.txt and me@airpot.example", None),
        ("Wo ist die Plattform?", None),
    ],
)
def test_slips_are_corrected_and_other_words_are_not(notes, typed, read):
    assert notes.searcher.corrected(typed) == (read or typed)


@pytest.mark.parametrize(
    ("name", "definition"),
    [
        ("parse_row", "def parse_row(line):"),
        ("parseRow", "export async function parseRow(line) {"),
        ("RowParser", "class RowParser:"),
        ("MOST_ROWS", "MOST_ROWS = 500"),
    ],
)
def test_a_definition_leads_its_uses(store, reranker, name, definition):
    uses = [document(f"{number}.py", f"x{number} = {name}(a) + {name}(b)") for number in range(40)]
    list(store.add_all([*uses, document("home.py", f"{definition}\n    {prose(1)[:100]}")]))
    for query in (name, f"Where is {name} defined?"):
        assert store.search(query, 1)[0].path == store.search(query, 1, reranker=reranker)[0].path == "home.py"
    assert [hit.path for hit in store.search(name, where=Filter(("7.py",)))] == ["7.py"]


@pytest.mark.parametrize("named", [None, "default"])
def test_a_library_keeps_the_embedder_that_was_the_default_when_it_was_made(tmp_path, named):
    folder, former = write(tmp_path / "notes", {"a.txt": NOTES["a"]}), "Xenova/all-MiniLM-L6-v2"
    with Library(embedder=former) as library:
        library.ingest(folder)
    with Library(embedder=named) as library:
        library.ingest(write(folder, {"g.txt": NOTES["g"]}))
        assert library.status().embedder == former and library.search("flight")[0].name == "g.txt"
        library.reindex("default")
        assert library.status().embedder != former and library.search("Flughafen")[0].name == "g.txt"
