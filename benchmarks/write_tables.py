"""Fills the docs' tables from benchmarks/results: python benchmarks/write_tables.py

A page marks a table with `<!-- table: BENCHMARK.FUNCTION -->` and `<!-- end -->`.
"""

import re
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]


def filled(page: str) -> str:
    """Return the page with each marker followed by the table that its function returns."""

    def fill(marker: re.Match) -> str:
        module, name = marker[1].split(".")
        table = getattr(import_module(module), name)()
        return f"<!-- table: {marker[1]} -->\n{table}\n<!-- end -->"

    return re.sub(r"<!-- table: (.*?) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
