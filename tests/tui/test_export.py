"""What leaves the chat as Markdown, and which documents and turns the chat answers from."""

import html
import os
import re

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import edge_rag
from edge_rag.tui.conversation import Conversation, Sentence, Source, Step, Turn
from edge_rag.tui.export import conversation_markdown, turn_markdown
from tests.support.chat_app import chat_app
from tests.support.ingesting import write

PIECES = ["<script>", "<img src=x>", "![a](http://b.example)", "[a]: /b", "[1]", "```", "`", "\n", "\n\n", "&lt;"]
texts = st.lists(st.sampled_from([*PIECES, "\\", "*a*", "_", "a_b", " ", "#", "<!--", "~~~", "|"])).map("".join)


@given(texts, texts, texts)
def test_nothing_that_was_written_acts_as_markup(question, answer, path):
    turn = Turn(f"Q{question}", answer, sources=[Source(f"/{path}", path, 0, 1, "")], trail=[Step(question, [])])
    markdown = conversation_markdown(Conversation(title=question, turns=[turn, turn]))
    page = MarkdownIt("commonmark").enable("table").render(markdown).partition("-->")[2]
    assert not re.search("<(script|img|a |!--)", page)
    assert [*map(html.unescape, re.findall("<h2>(Q.*)</h2>", page))] == [" ".join(turn.question.split())] * 2
    assert html.unescape(page).count(" ".join(f"[1] /{path}".split())) >= 2


def test_an_answer_keeps_its_own_markdown():
    answer = "Use **this**:\n\n```html\n<b>bold</b>\n```\n\nor `<i>`."
    assert turn_markdown(Turn("How?", answer)) == answer


def test_an_answer_that_its_own_sources_do_not_support_is_tied_to_earlier_documents():
    conversation, first = Conversation(), Turn("Pay?", "9.", sources=[Source("/pay.txt", "", 0, 1, "")])
    for source, tied in ((0, {"/b.txt"}), (None, {"/b.txt", "/pay.txt"})):
        turn = Turn("And?", "9.", sources=[Source("/b.txt", "", 0, 1, "")], sentences=[Sentence(0, 2, source)])
        assert conversation.add(turn, [first]).paths == tied


async def test_the_chat_keeps_to_its_paths_and_to_their_present_text(notes_library, random_model, tmp_path):
    docs = write(tmp_path.resolve() / "docs", {"flat.txt": "The boiler was serviced by Southgate."})
    other = write(tmp_path.resolve() / "other", {"roof.txt": "The roof was mended by Tiles Ltd."})
    async with chat_app(random_model, docs, max_tokens=2) as user:
        session = user.app.session
        await user.do("Who serviced the boiler?")
        assert user.app.conversation.turns[-1].paths == {str(docs / "flat.txt")}
        write(docs, {"flat.txt": "The boiler was serviced by Eastgate."})
        await user.do("Who serviced the boiler?")
        old, new = user.app.conversation.turns
        assert new.sources[0].says("The boiler was serviced by Eastgate.") and old.sources != new.sources
        assert len(session._chat.history) == 1

        await user.do(f"/export {docs / 'chat.md'}")
        assert os.name != "posix" or (docs / "chat.md").stat().st_mode & 0o077 == 0
        await user.do("/new")
        await user.do(f"/add {docs} {other}")
        assert user.sees("Skipped, exported conversation")
        assert list(user.app.conversation.filters) == [str(docs), str(other)]
        await user.do("Who mended the roof?")
        await user.do(f"/export {docs / 'chat.html'}")
        assert user.sees("An export is Markdown") and not (docs / "chat.html").exists()
    with edge_rag.Library() as library:
        assert library.files([docs]) == [str(docs / "flat.txt")]
