"""A difference, a share or an average of figures in the passages. The model says which, and Python works it out."""

import ast
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping

from edge_rag.answering import amounts, intent, prompt
from edge_rag.answering.request import Request
from edge_rag.answering.results import Computed, Line
from edge_rag.answering.words import FIGURE, Span, is_year, sentences, value_of, wording
from edge_rag.results import Hit

_ASK = "Write only the calculation, as one expression with the figures from the files."
_MOST_TOKENS = 60
_SIGNS: dict[type[ast.operator], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_TERMS = """
start: EXPRESSION /\\n| ?=/?
SIGNED: "-"? FIGURE | "(-" FIGURE ")"
SUM: SIGNED (" + " SIGNED){1,11}
MEAN: "(" SUM ") / " /[2-9]|1[0-2]/
TERM: SIGNED | "(" SUM ")" | "(" SIGNED " - " SIGNED ")" | MEAN | "(" MEAN ")"
DIFFERENCE: TERM " - " TERM
SHARE: TERM " / " TERM
"""
_SCALES = {"thousand", "million", "billion"}
_SHARES = ("percent", "%", "ratio", "proportion", "share", " per ", " rate of", "times")


def _grammar(question: str, figures: Iterable[str]) -> str:
    """A small model divides whenever it may, so it may only where the question speaks of a share."""
    asked = intent.operations(question)
    forms = ["SIGNED", "DIFFERENCE" if "calculate" in asked else "MEAN" if "average" in asked else "SUM"]
    if any(words in question.lower() for words in _SHARES):
        forms += ['SHARE " * 100"?', '"(" SHARE ") * 100"']
    return f"{_TERMS}EXPRESSION: {' | '.join(forms)}\nFIGURE: {' | '.join(map(json.dumps, figures))}"


def compute(request: Request, read: prompt.Fitted) -> Computed | None:
    """Only stated figures can be used. None if the model picks one alone, which needs no computing."""
    sources = [excerpt.hit for excerpt in read.passages]
    places: dict[str, tuple[Hit, Span]] = {}
    for hit in sources:
        for start, end in sentences(hit.text):
            for figure in FIGURE.findall(hit.text[start:end]):
                places.setdefault(_plain(value_of(figure)), (hit, (start, end)))
    if len(places) < 2:
        return None
    grammar = _grammar(request.question, places)
    expression = request.write(read.asking(request.question, _ASK), _MOST_TOKENS, grammar).rstrip(" =")
    try:
        tree = ast.parse(expression, mode="eval").body
        value = _evaluated(tree)
    except (SyntaxError, ZeroDivisionError):
        return None
    terms, _, divisor = expression.rpartition(") / ")
    is_mean = "average" in intent.operations(request.question) and " - " not in terms and len(divisor) < 3
    if not isinstance(tree, ast.BinOp) or (is_mean and terms and str(terms.count(" + ") + 1) != divisor):
        return None
    is_share = expression.endswith(" * 100")
    used = [_plain(value_of(figure)) for figure in FIGURE.findall(expression.removesuffix(" * 100"))]
    if len(set(used)) < 2:
        return None
    hit, span = places[used[0]]
    lines = Line(amounts.written(value) + "%" * is_share, hit, span), Line(f"Computed as {expression}")
    doubts = tuple(_doubts(request.question, expression, {one: places[one] for one in used if one in places}))
    return Computed(lines, tuple(sources), doubts, not doubts)


def _doubts(question: str, expression: str, used: Mapping[str, tuple[Hit, Span]]) -> Iterator[str]:
    scales = set()
    for plain, (hit, (start, end)) in used.items():
        for figure in FIGURE.finditer(hit.text, start, end):
            if _plain(value_of(figure[0])) == plain:
                scales |= {"".join(wording(hit.text[figure.end() : figure.end() + 12])[:1])} & _SCALES
                written = hit.text[slice(*amounts.in_full(hit.text, *figure.span()))]
                if written[0] in "(-−" and f"-{plain}" not in expression:
                    yield f"{written} may be negative, but was taken as positive."
                break
    if len(scales) > 1:
        yield "The figures have different scales, and were not converted."
    if all(is_year(float(plain)) for plain in used) and "year" not in question:
        yield "The figures look like years."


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
