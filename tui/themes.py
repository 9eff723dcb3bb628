"""The two looks. Every colour of text has a contrast of at least 4.5 with its background, apart from `faint` rules."""

import os

from textual.theme import Theme


def _theme(name: str, colours: dict[str, str], **own: str) -> Theme:
    scrollbar = {f"scrollbar-background{state}": colours["background"] for state in ("", "-hover", "-active")}
    variables = {
        "block-cursor-background": own["chosen"],
        "block-cursor-foreground": colours["foreground"],
        "block-cursor-blurred-background": own["chosen"],
        "block-cursor-text-style": "none",
        "input-selection-background": own["chosen"],
        "scrollbar": own["faint"],
        "scrollbar-hover": own["muted"],
    }
    return Theme(name, dark=name == "dark", variables=own | scrollbar | variables, **colours)  # type: ignore[arg-type]


DARK = _theme(
    "dark",
    {
        "background": "#14171f",
        "surface": "#1e2330",
        "panel": "#1e2330",
        "foreground": "#dde2ee",
        "primary": "#7fb4ff",
        "accent": "#6fdcc4",
        "warning": "#f0c070",
        "error": "#ff8c94",
    },
    muted="#929cb4",
    faint="#3b445b",
    chosen="#2b3c5e",
    marker="#1f544d",
    code="#d3b4ff",
)
LIGHT = _theme(
    "light",
    {
        "background": "#fdfcf9",
        "surface": "#f0eee8",
        "panel": "#f0eee8",
        "foreground": "#242833",
        "primary": "#1f5cc0",
        "accent": "#006f62",
        "warning": "#935400",
        "error": "#b82434",
    },
    muted="#5d6474",
    faint="#c9c7c0",
    chosen="#d8e4f9",
    marker="#bfeedd",
    code="#7038b8",
)


def terminal_theme() -> str:
    """Some terminals name their colours in COLORFGBG, the background last: 7 and 15 are the whites."""
    return LIGHT.name if os.environ.get("COLORFGBG", "").endswith((";7", ";15")) else DARK.name
