"""A difference, a share or an average of figures in the passages. The model says which, and Python works it out."""

import ast
import json
import operator
from collections.abc import Callable, Sequence

from edge_rag.answering import amounts, prompt
from edge_rag.answering.excerpts import Excerpt
from edge_rag.answering.request import Request
from edge_rag.answering.results import Computed, Line
from edge_rag.answering.words import FIGURE, Span, sentences, value_of
from edge_rag.results import Hit

_ASK = "Write only the calculation, as one expression with the figures from the files."
_MOST_TOKENS = 60
_SIGNS: dict[type[ast.operator], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_GRAMMAR = """
start: EXPRESSION /\\n| ?=/?
EXPRESSION: TERM (SIGN TERM)* (" * 100" | " / " /[2-9]|1[0-2]/)?
TERM: SUM | "(" SUM (SIGN SUM)+ ")" (" / " /[2-9]/)?
SUM: SIGNED | "(" SIGNED (SIGN SIGNED)+ ")"
SIGNED: "-"? FIGURE | "(-" FIGURE ")"
SIGN: " + " | " - " | " * " | " / "
FIGURE: """


def compute(request: Request, passages: Sequence[Excerpt], history: Sequence[prompt.Turn]) -> Computed | None:
    """Only stated figures can be used. None if the model picks one alone, which needs no computing."""
    sources = [excerpt.hit for excerpt in passages]
    places: dict[str, tuple[Hit, Span]] = {}
    for hit in sources:
        for start, end in sentences(hit.text):
            for figure in FIGURE.findall(hit.text[start:end]):
                places.setdefault(_plain(value_of(figure)), (hit, (start, end)))
    if len(places) < 2:
        return None
    grammar = _GRAMMAR + " | ".join(map(json.dumps, places))
    expression = request.write(prompt.messages(request.question, passages, history, _ASK), _MOST_TOKENS, grammar)
    expression = expression.rstrip(" =")
    try:
        tree = ast.parse(expression, mode="eval").body
        value = _evaluated(tree)
    except (SyntaxError, ZeroDivisionError):
        return None
    if not isinstance(tree, ast.BinOp):
        return None
    is_share = expression.endswith(" * 100")
    used = [_plain(value_of(figure)) for figure in FIGURE.findall(expression.removesuffix(" * 100"))]
    hit, span = places[used[0]]
    lines = Line(amounts.written(value) + "%" * is_share, hit, span), Line(f"Computed as {expression}")
    return Computed(lines, tuple(sources))


def _plain(value: float) -> str:
    return f"{value:f}".rstrip("0").rstrip(".")


def _evaluated(node: ast.expr) -> float:
    match node:
        case ast.BinOp(left, sign, right):
            return _SIGNS[type(sign)](_evaluated(left), _evaluated(right))
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluated(operand)
        case ast.Constant(int() | float() as value):
            return value
    raise SyntaxError
