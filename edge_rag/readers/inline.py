"""The wording of what stands within a line, so that every format says it in the same way."""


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
    bare = address.removeprefix("mailto:").removeprefix("tel:")
    leads_out = bare != address or address.startswith(("http://", "https://", "ftp://"))
    if not leads_out or not text.strip() or bare.rpartition("://")[2].rstrip("/") in text:
        return text
    return f"{text.rstrip()} <{bare}>{text[len(text.rstrip()) :]}"


def aside(kind: str, text: str) -> str:
    """A note or comment."""
    return f"[{kind}: {text.strip()}]" if text.strip() else ""
