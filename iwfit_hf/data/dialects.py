"""How a delimited file separates and quotes its cells, which CleverCSV finds, and whether it is a table at all."""

import csv
import re
from collections import Counter
from typing import Any

import clevercsv

from .names import TEXT_NAMES, plain_name
from .options import ReadOptions

NO_SEPARATOR = "\x1f"


def _is_one_column(lines: list[str], dialect: dict[str, Any], suffix: str, options: ReadOptions) -> bool:
    """Whether the separator is only the punctuation of a text on each line."""
    rows = list(csv.reader(lines, **dialect))
    if any(len(cells) > 1 and options.known_names(cells) for cells in rows[:5]):
        return False
    widths, later = Counter(map(len, rows)), [cell for cells in rows for cell in cells[1:]]
    if plain_name(lines[0]) in TEXT_NAMES or widths[1] > max(len(rows) / 2, 10 * (len(rows[-1]) > 1)):
        return True
    spaced = sum(bool(re.match(' [^"]', cell)) for cell in later) > len(later) / 2
    ragged = suffix == ".txt" and widths.most_common(1)[0][1] <= 0.8 * len(rows)
    return dialect["delimiter"] != "\t" and (ragged or (spaced and options.verbatim and not options.text_columns))


def find_dialect(head: list[str], separator: str | None, suffix: str, options: ReadOptions) -> dict[str, Any]:
    """The arguments of `csv.reader` for a file that starts with these lines."""
    lines = [line for line in head if line.strip()] or [""]
    sample = "".join(lines)[:20_000]
    marks = list(separator or ("\t" if suffix in (".tsv", ".tab") and "\t" in lines[-1] else "\t;|,"))
    found = clevercsv.Detector().detect(sample, delimiters=marks)
    mark = separator or (found.delimiter if found else max(marks, key=lines[0].count)) or NO_SEPARATOR
    dialect: dict[str, Any] = {"delimiter": mark, "quotechar": "'" if found and found.quotechar == "'" else '"'}
    if mark == NO_SEPARATOR or (not separator and _is_one_column(lines, dialect, suffix, options)):
        plain = suffix == ".txt" and plain_name(lines[0]) not in TEXT_NAMES
        return {"delimiter": NO_SEPARATOR, "quotechar": '"', "quoting": csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL}
    # Many tab-separated files do not quote, which shows in lone quotes that a writer would have doubled.
    lone = [bool(re.search(r'[^"\t\\]"[^"\t\r\n]', line)) for line in lines if '"' in line]
    if mark == "\t" and sum(lone) > len(lone) / 2 and len({line.count(mark) for line in lines}) == 1:
        dialect["quoting"] = csv.QUOTE_NONE
    padded_quotes = any(re.match(' +"', cell) for cells in csv.reader(lines, **dialect) for cell in cells)
    return dialect | {"skipinitialspace": mark != " " and (padded_quotes or not options.verbatim)}
