import runpy

from tests.launching import ROOT


def test_the_generated_tables_are_those_of_the_committed_results():
    filled = runpy.run_path(str(ROOT / "benchmarks/write_tables.py"))["filled"]
    pages = [text for path in (ROOT / "docs").glob("*.md") if "<!-- table" in (text := path.read_text("utf-8"))]
    assert pages
    assert [filled(text) for text in pages] == pages, "Run benchmarks/write_tables.py"
