"""The tables and the plot of `benchmarks.kv_quality`. Intervals are 95%, from resampling the questions."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Results = dict[str, list[tuple[str, bool, float]]]
Values = NDArray[np.float64]

FULL = "full"
SHARES = (0.05, 0.1, 0.2, 0.4)
SCORERS = {"recent": (False, True), "keys": (False,), "kvzip": (False, True), "kvzip+": (False, True)}  # RestoreKV?
_NAMES = {"recent": "Recency", "keys": "Keys", "kvzip": "KVzip", "kvzip+": "KVzip+"}
# By name: the kinds of question, and the column.
_MEASURES = {
    "Needles right, %": (("needle",), 1),
    "SQuAD right, %": (("squad",), 1),
    "KL from the full cache": (("needle", "squad"), 2),
}
_ALL_RIGHT = (("needle", "squad"), 1)


def condition(scorer: str, restoring: bool, share: float) -> str:
    return f"{scorer}{' restored' * restoring} {share}"


def table(results: Results) -> str:
    header = "|{}|" + "|".join(f"{share:.0%} kept" for share in SHARES) + "|\n" + "|---" * (len(SHARES) + 1) + "|"
    lines = []
    for title, measure in _MEASURES.items():
        digits, full = 0 if measure[1] == 1 else 3, _values(results, FULL, measure)
        lines += [
            f"\n{len(full)} questions; full cache: {_shown(_interval(_mean, full), digits)}\n",
            header.format(title),
        ]
        for label, scorer, restoring in _curves():
            cells = (_values(results, condition(scorer, restoring, share), measure) for share in SHARES)
            lines.append(f"|{label}|{'|'.join(_shown(_interval(_mean, cell), digits) for cell in cells)}|")
    lines += ["", header.format("Of eviction's loss, % recovered")]
    for scorer in ("kvzip", "kvzip+"):
        for title, measure in (("accuracy", _ALL_RIGHT), ("KL", _MEASURES["KL from the full cache"])):
            names = [(FULL, condition(scorer, False, share), condition(scorer, True, share)) for share in SHARES]
            found = (_interval(_recovered, *(_values(results, name, measure) for name in three)) for three in names)
            lines.append(f"|{_NAMES[scorer]}, {title}|{'|'.join(_shown(each, 0) for each in found)}|")
    return "\n".join(lines)


def plot(results: Results, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure, percents = Figure(figsize=(11, 3.6), layout="constrained"), [100 * share for share in SHARES]
    for column, (title, measure) in enumerate(_MEASURES.items(), 1):
        axes = figure.add_subplot(1, len(_MEASURES), column, title=title, xlabel="Kept, %", xscale="log")
        for label, scorer, restoring in _curves():
            cells = [_interval(_mean, _values(results, condition(scorer, restoring, each), measure)) for each in SHARES]
            (middle, low, high), colour = np.array(cells).T, f"C{list(SCORERS).index(scorer)}"
            axes.plot(percents, middle, "o-" if restoring else ".--", color=colour, label=label)
            axes.fill_between(percents, low, high, color=colour, alpha=0.08, linewidth=0)
        if measure[1] == 1:
            axes.axhline(_values(results, FULL, measure).mean(), color="black", linewidth=1, label="Full cache")
        else:
            axes.set_yscale("log")
        axes.set_xticks(percents, [f"{each:.0f}" for each in percents])
        axes.set_xticks([], minor=True)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def _curves() -> Iterator[tuple[str, str, bool]]:
    for scorer, variants in SCORERS.items():
        yield from ((_NAMES[scorer] + " with RestoreKV" * restoring, scorer, restoring) for restoring in variants)


def _values(results: Results, name: str, measure: tuple[tuple[str, ...], int]) -> Values:
    return np.array([100 * right if measure[1] == 1 else kl for kind, right, kl in results[name] if kind in measure[0]])


def _mean(values: Values) -> Values:
    return np.asarray(values.mean(axis=-1))


def _recovered(full: Values, evicted: Values, restored: Values) -> Values:
    with np.errstate(all="ignore"):
        return np.asarray(100 * _mean(restored - evicted) / _mean(full - evicted))


def _interval(statistic: Callable[..., Values], *columns: Values) -> tuple[float, float, float]:
    resampled = np.random.default_rng(0).integers(len(columns[0]), size=(2000, len(columns[0])))
    low, high = np.nanquantile(statistic(*(each[resampled] for each in columns)), [0.025, 0.975], method="nearest")
    return float(statistic(*columns)), float(low), float(high)


def _shown(interval: tuple[float, float, float], digits: int) -> str:
    if not np.isfinite(interval).all():
        return "too little lost"
    return "{:.{digits}f} ({:.{digits}f} to {:.{digits}f})".format(*interval, digits=digits)
