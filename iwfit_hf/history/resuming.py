"""Finds a checkpoint that is whole, and checks its history against the training set."""

import json
from pathlib import Path

from ..messages import warn
from .history import LossHistory
from .storage import history_path
from .table import SPARE


def _saved_step(checkpoint: Path) -> int | None:
    """Trainer writes its state last, so a checkpoint that has it has the rest."""
    try:
        return json.loads((checkpoint / "trainer_state.json").read_text(encoding="utf-8"))["global_step"]
    except (OSError, ValueError, KeyError):
        return None


def last_complete_checkpoint(output_dir: str) -> str | None:
    """Stock `Trainer` takes the highest number, even if the process was killed while writing it."""
    numbered = {path: path.name.removeprefix("checkpoint-") for path in Path(output_dir).glob("checkpoint-*")}
    for path in sorted((p for p in numbered if numbered[p].isdigit()), key=lambda p: -int(numbered[p])):
        if _saved_step(path) is not None and not (path / "checkpoint-is-incomplete.txt").exists():
            return str(path)
        warn(f"{path} was not written to its end, and is passed over.")
    return None


def resumed_history(checkpoint: str, fresh: LossHistory, stream: bool) -> LossHistory:
    """The checkpoint's history, in the row order of `fresh`, which is the one that a new run would start with."""
    path = history_path(checkpoint)
    if not path.exists():
        warn(f"{checkpoint} has no loss history, as with the stock Trainer's. The history starts empty from here.")
        return fresh
    saved = LossHistory.load(checkpoint)

    def refuse(reason: str) -> ValueError:
        return ValueError(
            f"The loss history {path} {reason}. Resume with the data and id_column that it was made with, or delete "
            "the file to go on with an empty history."
        )

    if saved.notes.get("global_step") != _saved_step(Path(checkpoint)):
        raise refuse(f"is from step {saved.notes.get('global_step')}, which is not this checkpoint's")
    if (saved.table.ids is None) != (fresh.table.ids is None):
        raise refuse(
            "has no ids, and this run has an id_column" if saved.table.ids is None else "was kept by an id_column"
        )
    if stream:
        if saved.table.ids is None and len(saved):
            raise refuse("was kept by row position, which a stream does not have")
    elif len(saved) != len(fresh):
        raise refuse(f"has {len(saved):,} rows, and the training set has {len(fresh):,}")
    elif fresh.table.ids is not None and saved.table.ids != fresh.table.ids:
        unknown = saved.table.find(fresh.table.ids) == SPARE
        if unknown.any():
            raise refuse(f"has other ids than the training set: it lacks {fresh.table.ids[unknown.argmax()]!r}")
        saved.table.reorder(fresh.table.ids)
        warn("The rows are in another order than at the checkpoint. Their histories follow their ids.")
    elif fresh.table.ids is None and saved.notes.get("order_digest") != fresh.notes["order_digest"]:
        warn(
            f"The training rows differ from those of {checkpoint}. If the data set was reordered, rows now get other "
            "rows' histories: restore the order, or train with an id_column."
        )
    if fresh.table.traces is not None and saved.table.traces is None:
        warn(f"{checkpoint} was saved without keep_traces, so this run keeps none either.")
    saved.notes |= fresh.notes
    return saved
