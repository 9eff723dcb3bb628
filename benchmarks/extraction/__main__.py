"""How often `extract` fills a cell rightly, and leaves it empty where the document has no value.

    python -m benchmarks.extraction [OFFICE_FOLDER] --model MODEL [--quick]

With no folder it reads invented documents that had no part in choosing the prompt. With one, it reads the PDFs in
`docs/bills` and `docs/invoices` there. Their right values are found by pattern in PDFium's raw text. A bill's date is
its period, and a due date is wrong. None has an order number. Give --label when the code changes.
"""

import re
from functools import cache, partial
from pathlib import Path

import pypdfium2

from benchmarks.extraction.samples import FIELDS, UNSEEN
from benchmarks.harness import FOLDER, ResultsLog, command_line, share
from edge_rag import Library, Model, extract

_PATTERNS = {
    "supplier": r"\A(.+)",
    "date": r"^(?:Invoice date|Billing period) (.+)",
    "total": r"^Total\D+([\d.,]+)",
}

Labels = dict[Path, dict[str, str | None]]


def office(folder: Path) -> Labels:
    labels: Labels = {}
    for file in sorted(file for kind in ("bills", "invoices") for file in folder.glob(f"docs/{kind}/*.pdf")):
        text = pypdfium2.PdfDocument(file)[0].get_textpage().get_text_range().replace("\r", "")
        labels[file] = {name: re.findall(pattern, text, re.M)[0] for name, pattern in _PATTERNS.items()}
        labels[file]["order number"] = None
    return labels


def samples() -> Labels:
    (folder := FOLDER / "extraction").mkdir(exist_ok=True)
    for name, (text, _) in UNSEEN.items():
        (folder / name).write_text(text, "utf-8")
    return {folder / name: dict(zip(FIELDS, values, strict=True)) for name, (_, values) in UNSEEN.items()}


def is_right(cell: str | None, label: str | None) -> bool:
    """The whole value and no more, with or without its currency sign or its last point."""
    return (cell and cell.strip("£€$. ")) == label


def main() -> None:
    parser = command_line(__doc__, quick="two documents")
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--model", required=True)
    parser.add_argument("--label", default="current")
    arguments = parser.parse_args()
    log = ResultsLog(f"extraction_{arguments.label}", arguments.fresh)
    labels = office(arguments.data) if arguments.data else samples()
    model = cache(partial(Model, arguments.model, head="dense", kv_store=False))

    def read(library: Library, file: Path) -> dict[str, str | None]:
        [record] = extract(library, model(), list(labels[file]), [file])
        return {name: cell.text if cell else None for name, cell in record.cells.items()}

    stated: dict[str, list[bool]] = {}
    absent: list[bool] = []
    with Library(FOLDER / f"extraction_{'office' if arguments.data else 'samples'}.db") as library:
        library.ingest(*labels)
        for file in list(labels)[: 2 if arguments.quick else None]:
            cells = log.measure(f"{arguments.model}: {file.name}", partial(read, library, file))
            for name, label in labels[file].items():
                (stated.setdefault(name, []) if label else absent).append(right := is_right(cells[name], label))
                if not right:
                    print(f"{file.name}, {name}: {cells[name]!r}, not {label!r}", flush=True)
    for name, outcomes in stated.items():
        print(f"{name}: {share(outcomes)}")
    print(f"All stated values: {share([each for outcomes in stated.values() for each in outcomes])}")
    print(f"Rightly empty: {share(absent)}")


if __name__ == "__main__":
    main()
