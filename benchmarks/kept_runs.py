"""Copies a comparison's plan and finished runs into results/: python benchmarks/kept_runs.py OUTPUT_DIR NAME"""

import json
import shutil
import sys
from pathlib import Path

RESULTS = Path(__file__).parent / "results"


def keep(folder: Path, kept: Path) -> None:
    shutil.rmtree(kept, ignore_errors=True)
    (kept / "runs").mkdir(parents=True)
    plan = json.loads(Path(shutil.copy(folder / "plan.json", kept)).read_text())
    cells = [cell for table in plan["tables"] for cell in table["cells"]]
    for name in {name for cell in cells for names in cell["runs"].values() for name in names}:
        if (run := folder / "runs" / f"{name}.json").exists():
            shutil.copy(run, kept / "runs")


if __name__ == "__main__":
    keep(Path(sys.argv[1]), RESULTS / sys.argv[2])
