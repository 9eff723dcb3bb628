"""The wording of what stands within a line, so that every format says it in the same way."""

# Longer addresses are those that track their readers. They would fill a passage, and nobody asks for one.
_LONGEST_ADDRESS = 200


def one_line(text: str) -> str:
    return " ".join(text.split())


def struck(text: str) -> str:
    """Text that is shown, but struck out. Give a whole run of it at once."""
    return f" [struck out: {text.strip()}] " if text.strip() else text


def ticked(is_ticked: bool) -> str:
    """A box, which stands before or after its label."""
    return "[x]" if is_ticked else "[ ]"


def linked(text: str, address: str) -> str:
    """A link's text, with its address if that leads out of the document and says more than the text does."""
    bare = address[7:].partition("?")[0] if address.startswith("mailto:") else address.removeprefix("tel:")
    leads_out = bare != address or address.startswith(("http://", "https://", "ftp://"))
    is_shown = bare.rpartition("://")[2].removeprefix("www.").rstrip("/") in text
    if not leads_out or not text.strip() or is_shown or len(bare) > _LONGEST_ADDRESS:
        return text
    return f"{text.rstrip()} <{bare}>{text[len(text.rstrip()) :]}"


def aside(kind: str, text: str) -> str:
    """A note or comment."""
    return f"[{kind}: {text.strip()}]" if text.strip() else ""


def signed(kind: str, author: str) -> str:
    """The kind of a note that has an author."""
    return f"{kind} by {one_line(author)}" if author.strip() else kind
