"""Reading order, margins, paragraphs and headings."""

import random
import re
from collections import Counter

import pytest

from edge_rag.readers.document import Heading, Item
from tests.support.documents import lines_of, pdf, placed, sections_of, text_of
from tests.support.printing import blocks_of, lines, rectangle, stroke, text, wrapped

STORY = (
    "The ferry leaves the north quay at seven in the morning and calls at both of the islands before it turns for "
    "home, unless the wind is too strong for it to lie alongside the outer pier, in which case the passengers for "
    "Skerry are landed by a small boat from the bay and their goods follow on the next calm day."
)


def stored(*pages, **keys):
    return text_of("a.pdf", pdf(*pages, **keys))


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("count", [2, 3])
def test_blocks_side_by_side_stay_apart(across, count):
    blocks = [
        ["The shop opens at nine and", "closes at five on weekdays."],
        ["Parking is free for an hour", "behind the old corn market."],
        ["Dogs are welcome if they are", "kept on a lead at all times."],
    ][:count]
    cells = [(row, at) for at in range(count) for row in range(2)]
    page = "".join(
        text(40 + 180 * at, 100 + 12 * row, blocks[at][row]) for row, at in (sorted(cells) if across else cells)
    )
    assert stored(page).split("\n\n") == [" ".join(block) for block in blocks]


def test_two_columns_of_names_are_no_labels_and_values():
    left = ["Ann Reed", "Chair", "", "Bo Lind", "Clerk", "and Treasurer", "", "Cy Moor", "Warden", "", "Di Holt"]
    right = ["Flo Penn", "Member", "Eastfield", "", "Gus Vale", "", "Hal Cole", "Guest", "", "Ivy Dunn", "Guest"]
    assert stored(lines(40, 100, left) + lines(300, 100, right)).split() == " ".join(left + right).split()


def test_a_note_in_the_margin_stays_out_of_the_sentence():
    rows = wrapped(STORY, 300)
    page = (
        lines(40, 100, rows[:2])
        + lines(400, 114, ["Times change", "in winter"], pitch=9, size=7)
        + lines(40, 124, rows[2:])
    )
    assert stored(page).split("\n\n") == [STORY, "Times change in winter"]


def test_a_tinted_box_is_read_by_itself():
    rows = wrapped(STORY, 250)
    box = rectangle(320, 90, 200, 90, grey=0.9) + lines(
        330, 107, ["Fares", "Adults pay four pounds", "Dogs go free"], pitch=17
    )
    assert stored(lines(40, 100, rows[:3]) + box + lines(40, 136, rows[3:])).startswith(f"{STORY}\n\nFares")


@pytest.mark.parametrize("footer", ["{}", "- {} -", "Page {} of 3", "Harbour guide | {}"])
@pytest.mark.parametrize("first", [1, 41])
def test_a_sentence_crosses_pages_whole(footer, first):
    rows = wrapped(STORY, 300)
    bodies = [
        lines(40, 700, rows[:2]),
        lines(40, 90, [*rows[2:], "Fares are paid on board."]),
        text(40, 90, "Dogs go free."),
    ]
    pages = [
        text(40, 40, "Island Ferries Limited") + body + text(300, 770, footer.format(first + n), align="centre")
        for n, body in enumerate(bodies)
    ]
    sections = sections_of("a.pdf", pdf(*pages))

    def pages_with(words):
        return [section.locator.page for section in sections if words in section.text]

    assert [pages_with(words) for words in (STORY, "Fares", "Dogs", "Island Ferries")] == [[1], [2], [3], [1]]
    assert not re.search(r"\d", "".join(section.text for section in sections))


def test_a_footnote_does_not_part_a_sentence():
    rows = wrapped(STORY, 300)
    found = stored(lines(40, 660, rows[:3]) + text(40, 720, "* Not on Sundays.", size=7), lines(40, 90, rows[3:]))
    assert STORY in found and "Not on Sundays." in found


@pytest.mark.parametrize("turns", [False, True], ids=["on its page", "on the next"])
def test_a_figure_does_not_part_a_sentence(turns):
    rows = wrapped(STORY, 300)
    start = (
        lines(40, 100, rows[:2])
        + text(40, 160, "Sailings by month", size=13)
        + text(40, 260, "THE HARBOUR BOARD", font="B", size=8)
    )
    found = stored(start, lines(40, 90, rows[2:])) if turns else stored(start + lines(40, 300, rows[2:]))
    assert found.split("\n\n") == [STORY, "Sailings by month", "THE HARBOUR BOARD"]


def test_a_decimal_point_ends_no_sentence():
    start = ["The new pier and the road that leads down to it", "cost the people of the two islands about 2.5"]
    assert "2.5 million pounds." in stored(lines(40, 700, start), text(40, 90, "million pounds."))


def test_what_differs_from_page_to_page_is_no_footer():
    pages = [
        text(40, 50, f"Week {n}", font="B") + lines(40, 90, wrapped(STORY, 300)) + text(40, 760, f"Total due {total}")
        for n, total in enumerate((30, 45, 12), 1)
    ]
    sections = sections_of("a.pdf", pdf(*pages))
    assert [(s.locator.page, s.locator.headings, s.text[-12:]) for s in sections] == [
        (n, (f"Week {n}",), f"Total due {total}") for n, total in enumerate((30, 45, 12), 1)
    ]


@pytest.mark.parametrize(("x", "step"), [(50, 1), (560, 1), (50, 5)])
def test_line_numbers_stay_out_of_sentences(x, step):
    rows = wrapped(" ".join([STORY] * 4), 200)
    numbers = (text(x, 76 + 20 * n, str(n), align="right") * (n % step == 0) for n in range(1, len(rows) + 1))
    page = "".join(
        number + text(80, 96 + 20 * n, row) for n, (number, row) in enumerate(zip(numbers, rows, strict=True))
    )
    assert stored(page).split() == STORY.split() * 4


def test_the_numbers_of_a_list_are_no_line_numbers():
    names = ["Harbour office", "Ticket hall", "Waiting room", "Freight shed", "Fuel store", "Slipway"]
    found = stored(
        "".join(text(40, 100 + 14 * n, str(n + 1)) + text(80, 100 + 14 * n, name) for n, name in enumerate(names))
    )
    assert found.split("\n") == [f"{n}: {name}" for n, name in enumerate(names, 1)]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            ["A well-known and ef-", "ficient way is the well-", "known one of Smith-", "Jones."],
            "A well-known and efficient way is the well-known one of Smith-Jones.",
        ),
        (
            ["for those who are self-", "taught or hold a long-", "term lease of 20-", "30 years"],
            "for those who are self-taught or hold a long-term lease of 20-30 years",
        ),
        (
            ["the sea and a wall: a sea-", "wall with a rail, with-", "out steps and without lamps"],
            "the sea and a wall: a sea-wall with a rail, without steps and without lamps",
        ),
        (["both the short-", "and long-term plans"], "both the short- and long-term plans"),
    ],
)
def test_only_the_typesetters_hyphens_are_removed(rows, expected):
    assert stored(lines(40, 100, rows)) == expected


def test_a_word_processor_breaks_no_words():
    data = pdf(lines(40, 100, ["It is run by a husband-", "wife team."]), objects=["<< /Producer (LibreOffice 7.6) >>"])
    assert text_of("a.pdf", data.replace(b"/Root", b"/Info 3 0 R /Root")) == "It is run by a husband-wife team."


def test_headings_are_found_by_their_type():
    body = wrapped(STORY, 400)
    page = text(40, 60, "Harbour guide", size=20) + text(40, 100, "Ferries", size=14) + lines(40, 120, body)
    page += text(40, 190, "In winter", font="B") + lines(40, 202, body)
    page += text(40, 270, "Passengers must not stand on the ramp while it is moving.", font="B")
    page += text(40, 310, "Moorings", size=14) + lines(40, 330, body)
    found = [(block.level, block.text) for block in blocks_of(page) if isinstance(block, Heading)]
    assert found == [(1, "Harbour guide"), (2, "Ferries"), (3, "In winter"), (2, "Moorings")]
    assert {section.title for section in sections_of("a.pdf", pdf(page))} == {"Harbour guide"}


def test_items_keep_their_numbers_and_depths():
    items = [
        (40, "1.", "Pay the dues."),
        (60, "(a)", "By card."),
        (60, "(b)", "In cash."),
        (40, "2.", "Moor the boat."),
    ]
    page = "".join(
        text(x, 100 + 12 * n, mark) + text(x + 20, 100 + 12 * n, words) for n, (x, mark, words) in enumerate(items)
    )
    found = blocks_of(page)
    assert all(isinstance(item, Item) for item in found)
    assert [(40 + 20 * item.depth, item.label, item.text) for item in found] == items


@pytest.mark.parametrize("seed", range(150))
def test_no_word_is_lost_whatever_the_layout(seed):
    """Words, figures and marks fall on a loose grid, among rules, bars and shading."""
    chance = random.Random(seed)
    numbers, pages = iter(range(1000, 100_000, 7)), []
    for _ in range(chance.randint(1, 3)):
        edges = sorted(chance.sample(range(30, 500, 95), chance.randint(1, 5)))
        pitch, filled, page = chance.choice([11, 14, 24]), chance.uniform(0.3, 1), []
        for y in range(60, 60 + pitch * chance.randint(1, 25), pitch):
            page += [stroke(edges[0] - 4, y + 3, 590, y + 3)] * (chance.random() < seed % 3 / 2)
            for x in (x for x in edges if chance.random() < filled):
                form = chance.choice(
                    ["{}", "$ {}.50", "Q{}", "a to w{} of", "1. A{}", "L{}:", "({})", "- b{}", "[x] c{}"]
                )
                style = {"size": chance.choice([8, 8, 8, 6, 11]), "font": chance.choice("FFFB")}
                page.append(
                    text(
                        x + chance.choice([0, 0, 0, 20]),
                        y + chance.choice([0, 0, 0, 1]),
                        form.format(next(numbers)),
                        **style,
                    )
                )
        page += [stroke(x - 4, 40, x - 4, chance.choice([200, 700])) for x in edges if chance.random() < seed % 2]
        if seed % 5 == 0:
            chance.shuffle(page)
        pages.append(rectangle(20, 70, 570, pitch, grey=0.9) + "".join(page))
    expected = Counter(re.findall(r"\d{4,}", " ".join(re.findall(r"Td \((.*)\) Tj", "".join(pages)))))
    found = Counter()
    for block in blocks_of(*pages):
        parts = [cell for row in getattr(block, "rows", ()) for cell in row.cells]
        parts += [getattr(block, name, "") for name in ("text", "label", "value", "caption")]
        found.update(re.findall(r"\d{4,}", " ".join(part for part in parts if isinstance(part, str))))
    assert set(found) == set(expected)


def test_a_list_within_an_item_begins_on_its_own_line():
    page = (
        placed(50, 700, "2. The landlord shall repair") + placed(70, 688, "a. the roof") + placed(70, 676, "b. drains")
    )
    assert lines_of("a.pdf", pdf(page)) == ["2. The landlord shall repair", "a. the roof", "b. drains"]
