"""Whole screens, as characters and styles, so that no font comes into it. UPDATE_SNAPSHOTS=1 writes them again."""

import os
import string
from dataclasses import replace
from pathlib import Path

import pytest
from rich.cells import cell_len

import edge_rag
from edge_rag import Progress
from edge_rag.tui import themes
from edge_rag.tui.conversation import Step
from edge_rag.tui.jobs import Job
from edge_rag.tui.session import Session
from edge_rag.tui.widgets import bars
from tests.support.chat_app import chat_app, default_store, save_conversation

SNAPSHOTS = Path(__file__).parent / "snapshots"
DOCUMENTS = {
    "lease.txt": "The rent is 950 a month, due on the first.\n\nEither side may end the lease with three months' "
    "notice, in writing. The deposit is returned within thirty days.\n",
    "契約書.txt": "敷金は家賃の二か月分です。退去後に返金されます。\n",
}


def check(user, name):
    """The screen's text, then a letter for the style of each cell, then what the letters stand for."""
    letters, rows = {}, []
    for strip in user.strips():
        rows.append("")
        for segment in strip:
            for character in segment.text:
                style = segment.style
                look = [f"on {style.bgcolor.triplet.hex}"]
                if character != " ":
                    look[:0] = [*(name for name in ("bold", "italic") if getattr(style, name)), style.color.triplet.hex]
                letter = letters.setdefault(" ".join(look), ("." + string.ascii_letters)[len(letters)])
                rows[-1] += letter * cell_len(character)
    legend = [f"{letter} {style}" for style, letter in letters.items()]
    snapshot = "\n".join([user.screen().replace("\\", "/"), "", *rows, "", *legend, ""])
    file = SNAPSHOTS / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        file.write_text(snapshot, "utf-8")
    assert snapshot == file.read_text("utf-8")


@pytest.fixture
def flat(tmp_path, monkeypatch, cited_turn):
    """A saved conversation with every kind of turn, on a machine where nothing varies."""
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(bars, "resident_bytes", lambda: 412e6)
    monkeypatch.setattr(bars, "_SPINNER", "⠋")
    monkeypatch.setattr("edge_rag.tui.widgets.blocks.age", lambda _: "just now")
    lease, japanese = files = [tmp_path / name for name in DOCUMENTS]
    for file in files:
        file.write_text(DOCUMENTS[file.name], "utf-8")
    with edge_rag.Library() as library:
        library.ingest(*files)
    declined = cited_turn("Are pets allowed?", ("The documents do not say.", lease, "rent"), outcome="declined")
    deep = cited_turn(
        "How do I leave, and what do I get back?",
        ("- Give **three months'** notice, in writing.\n", lease, "three months' notice, in writing"),
        ("- 敷金は家賃の二か月分です。\n", japanese, "敷金は家賃の二か月分です。"),
        ("- The landlord pays for the move.",),
        trail=[
            Step("ending the lease", [str(lease)]),
            Step("deposit 敷金", [str(japanese)]),
            Step("ending the lease", []),
        ],
    )
    save_conversation("Leaving the flat", replace(declined, sentences=()), deep)


@pytest.mark.parametrize(("theme", "size"), [("dark", (80, 24)), ("light", (120, 32))])
async def test_a_conversation_and_its_sources(flat, random_model, theme, size):
    default_store().prefer("theme", theme)
    async with chat_app(random_model, size=size, memory="2GB", context=1024) as user:
        await user.settle()
        await user.click("Leaving the flat")
        await user.settle()
        check(user, f"conversation-{theme}")
        await user.press("ctrl+s")
        await user.settle()
        check(user, f"sources-{theme}")
        if theme == "dark":
            await user.press("escape", "ctrl+o")
            await user.until("enter resume")
            await user.pilot.pause(0.1)
            check(user, "chats-dark")


async def test_a_first_run_with_a_download(monkeypatch):
    monkeypatch.setattr(bars, "_SPINNER", "⠋")
    async with chat_app(None) as user:
        await user.settle()
        monkeypatch.setattr(Session, "jobs", [job := Job("")])
        job.progress = Progress("download", "Downloading a model", 300_000_000, 1_200_000_000, "bytes")
        monkeypatch.setattr(job, "seconds_left", lambda: 42)
        await user.do("/new")
        check(user, "first-run-dark")


@pytest.mark.parametrize("theme", [themes.DARK, themes.LIGHT], ids=lambda theme: theme.name)
def test_text_has_the_contrast_that_wcag_asks(theme):
    def luminance(colour):
        channels = [channel / 255 for channel in bytes.fromhex(colour[1:])]
        linear = [each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in channels]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    own = theme.variables
    inks = (theme.foreground, theme.primary, theme.accent, theme.warning, theme.error, own["muted"], own["code"])
    pairs = [(ink, paper) for ink in inks for paper in (theme.background, theme.surface)]
    for pair in (*pairs, (theme.foreground, own["marker"]), (theme.foreground, own["chosen"])):
        assert max(map(luminance, pair)) / min(map(luminance, pair)) >= 4.5, pair
