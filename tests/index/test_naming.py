"""A query that names a document is answered from it, and copies of a passage take one place."""

import json
from dataclasses import replace

import pytest

from edge_rag import Chat, Library, Model
from edge_rag.index import Filter, Store
from edge_rag.runtime import Session
from tests.index.stand_in import document, prose
from tests.support.ingesting import write

PARTIES = {"Nimbus": 90, "Sparkwell": 30, "Müller": 14, "Oakline": 60}


def contract(party):
    return f"{prose(party, 12)}\n\nThe notice period is {PARTIES[party]} days.\n\n{prose(party * 2, 12)}"


@pytest.fixture(scope="module")
def office(real_embedder, tmp_path_factory):
    documents = [
        *(document(f"/home/me/clients/{party}/contract.txt", contract(party)) for party in ("Nimbus", "Müller")),
        *(document(f"/home/me/{party}_agreement.txt", contract(party)) for party in ("Sparkwell", "Oakline")),
        *(
            document(f"/home/me/bills/power_2025-0{n}.txt", f"Electricity bill. Total due: {n}0 euros.")
            for n in (3, 4, 5)
        ),
        document("/home/me/scan0002.txt", "Invoice. Total due: 660 euros."),
        document("/home/me/notes/days.txt", "The bins go out on Tuesdays."),
    ]
    with Store(tmp_path_factory.mktemp("office") / "library.db", lambda _: real_embedder) as store:
        list(store.add_all(documents))
        yield store


@pytest.mark.parametrize(
    ("query", "name", "words"),
    [
        ("What is the notice period in the Nimbus contract?", "clients/Nimbus/contract.txt", "90 days"),
        ("muller notice period", "clients/Müller/contract.txt", "14 days"),
        ("How long is Sparkwell's notice period?", "Sparkwell_agreement.txt", "30 days"),
        ("In Oakline_agreement.txt, what is the notice period?", "Oakline_agreement.txt", "60 days"),
        ("What was the total of the April electricity bill?", "bills/power_2025-04.txt", "40 euros"),
        ("How much was the bill for May?", "bills/power_2025-05.txt", "50 euros"),
        ("In scan0002.txt, what is the total?", "scan0002.txt", "660"),
    ],
)
def test_the_name_chooses_the_document_and_the_rest_the_passage(office, query, name, words):
    best = office.search(query, 1)[0]
    assert (best.name, best.is_named) == (name, True) and words in best.text


def test_a_word_met_in_passing_or_shared_by_all_names_nothing(office):
    assert "notice period" in office.search("The notice period is how many days?", 1)[0].text
    assert not any(hit.is_named for hit in office.search("What may I pay at home?"))
    assert not any(hit.is_named for hit in office.search("power bill", where=Filter(("bills",))))
    assert {hit.name[:5] for hit in office.search("Nimbus notice", where=Filter(("bills",)))} == {"bills"}


def test_copies_take_one_place_unless_their_titles_differ(store):
    rule = "Five days of holiday may be carried over."
    copies = [document(f"{number}.txt", rule) for number in range(6)]
    list(
        store.add_all([*copies, document("b.txt", rule, title="Interns"), document("c.txt", "Holiday is now longer.")])
    )
    hits = store.search(rule, 3)
    assert sorted(len(hit.copies) for hit in hits) == [0, 0, 5] and {"b.txt", "c.txt"} < {hit.path for hit in hits}


@pytest.mark.parametrize("written", ["12,500", "12.500", "12'500", "12\u202f500", "12500"])
@pytest.mark.parametrize("asked", ["12500", "12,500"])
def test_a_number_is_found_however_its_digits_are_grouped(store, written, asked):
    texts = [f"The roof cost {written} in all.", "It took 12 days.", "We paid 500 in cash.", *map(prose, range(5))]
    list(store.add_all(document(f"{letter}.txt", text) for letter, text in zip("abcdefgh", texts, strict=True)))
    assert "a.txt" in [hit.path for hit in store.search(asked, 3, mode="keyword")]


def test_the_model_is_told_which_file_each_passage_is_from(tmp_path, real_model):
    folder = write(
        tmp_path / "clients",
        {f"{party}/contract.txt": f"The notice period is {days} days." for party, days in PARTIES.items()},
    )
    with Library() as library:
        library.ingest(folder)
        answer = Chat(library, real_model).ask("What is the notice period in the Oakline contract?", max_tokens=30)
    assert answer.sources[0].name == "Oakline/contract.txt" and "60" in answer.text


def test_the_evaluation_datas_searches(shared_data, tmp_path):
    folder = shared_data / "misreads"
    cases = [
        case
        for case in map(json.loads, (folder / "expected.jsonl").read_text("utf-8").splitlines())
        if "search" in case
    ]
    assert len(cases) == 5
    for number, case in enumerate(cases):
        with Library(tmp_path / f"{number}.db") as library:
            library.ingest(folder / case["path"])
            for search in case["search"]:
                hits = library.search(search["query"], search.get("k", 1))
                assert any(search["top_contains"] in hit.text for hit in hits), (search, hits)


def test_a_passages_label_is_not_repeated_in_the_answer(notes_library, random_model, monkeypatch):
    def echoing(session, *_, **__):
        text = "File: boiler.txt\nNorthgate did."
        yield from text
        return replace(session.unstarted(), text=text, stop_reason="stop")

    monkeypatch.setattr(Session, "run", echoing)
    with Library() as library, Model(random_model) as model:
        assert Chat(library, model).ask("Who serviced the boiler?").text == "Northgate did."
