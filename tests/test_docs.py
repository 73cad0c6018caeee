import runpy

from tests.launching import ROOT


def test_the_generated_tables_are_those_of_the_committed_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    filled = runpy.run_path(str(ROOT / "benchmarks/write_tables.py"))["filled"]
    paths = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    pages = [text for path in paths if "<!-- table" in (text := path.read_text("utf-8"))]
    assert pages
    assert [filled(text) for text in pages] == pages, "Run benchmarks/write_tables.py"


def test_keeping_a_restored_comparison_changes_nothing(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import kept_runs

    study, before = tmp_path / "recipe.json", (kept_runs.RESULTS / "recipe.json").read_text()
    study.write_text(before)
    monkeypatch.setattr(kept_runs, "RESULTS", tmp_path)
    kept_runs.restore("recipe/yelp-cnn/test", tmp_path / "folder")
    kept_runs.keep("recipe/yelp-cnn/test", tmp_path / "folder")
    assert study.read_text() == before
