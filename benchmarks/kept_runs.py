"""Keeps a comparison's plan and finished runs in benchmarks/results, or restores its folder from there.

    python benchmarks/kept_runs.py keep|restore NAME FOLDER

NAME is a study, such as `years`, or a comparison within one, such as `recipe/imdb-cnn`.
A study is one JSON object that maps each file's path to its content, one file a line.
"""

import argparse
import json
import tempfile
from pathlib import Path

from iwfit_hf.compare.summary import summarize

from common import RESULTS


def _study(name: str) -> tuple[Path, dict[str, dict]]:
    path = RESULTS / f"{name.partition('/')[0]}.json"
    return path, json.loads(path.read_text()) if path.exists() else {}


def kept_plan(name: str) -> dict | None:
    return _study(name)[1].get(f"{name}/plan.json")


def keep(name: str, folder: Path) -> None:
    """Replaces the comparison of that name, and leaves the study's others as they are."""
    path, files = _study(name)
    files = {key: content for key, content in files.items() if not key.startswith(f"{name}/")}
    plan = files[f"{name}/plan.json"] = json.loads((folder / "plan.json").read_text())
    cells = [cell for table in plan["tables"] for cell in table["cells"]]
    for run in {f"runs/{one}.json" for cell in cells for names in cell["runs"].values() for one in names}:
        if (folder / run).exists():
            files[f"{name}/{run}"] = json.loads((folder / run).read_text())
    lines = [f" {json.dumps(key)}: {json.dumps(files[key])}" for key in sorted(files)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def restore(name: str, folder: Path) -> None:
    if not kept_plan(name):
        raise SystemExit(f"{RESULTS} has no comparison named {name}.")
    if (folder / "runs").exists():
        raise SystemExit(f"{folder} already holds a comparison. Name another folder.")
    (folder / "runs").mkdir(parents=True)
    for key, content in _study(name)[1].items():
        if key.startswith(f"{name}/"):
            (folder / key.removeprefix(f"{name}/")).write_text(json.dumps(content) + "\n")


def summary(name: str) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        restore(name, Path(scratch))
        return summarize(Path(scratch))


if __name__ == "__main__":
    actions = {"keep": keep, "restore": restore}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=actions)
    parser.add_argument("name")
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    actions[given.action](given.name, given.folder)
