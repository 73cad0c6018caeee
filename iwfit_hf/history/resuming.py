"""Finds a checkpoint that is whole, and checks its history against the training set."""

import json
from pathlib import Path
from typing import Any

from ..files import require_intact, weights_in
from ..messages import warn
from .history import LossHistory
from .storage import history_path
from .table import SPARE

STATE_FILE = "trainer_state.json"


def _state(checkpoint: Path) -> dict[str, Any]:
    """Trainer writes its state last, so a checkpoint that has it had the rest."""
    try:
        return dict(json.loads((checkpoint / STATE_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _is_complete(checkpoint: Path) -> bool:
    def names(folder: Path) -> set[Path]:
        return {path.relative_to(folder) for path in folder.rglob("[!.]*")}

    state = _state(checkpoint)
    if "global_step" not in state or (checkpoint / "checkpoint-is-incomplete.txt").exists():
        return False
    # At its end a run deletes its last checkpoint if another is the best, and may have been killed doing so.
    best = state.get("best_model_checkpoint")
    return not (best and state["global_step"] >= state["max_steps"] and names(Path(best)) - names(checkpoint))


def last_complete_checkpoint(output_dir: str) -> str | None:
    """Stock `Trainer` takes the highest number, even if the process was killed while writing it."""
    numbered = {path: path.name.removeprefix("checkpoint-") for path in Path(output_dir).glob("checkpoint-*")}
    for path in sorted((p for p in numbered if numbered[p].isdigit()), key=lambda p: -int(numbered[p])):
        if _is_complete(path):
            return str(path)
        warn(f"{path} was not written to its end, and is passed over.")
    return None


def require_whole(checkpoint: Path) -> None:
    """Trainer would start a new optimizer without a word, and names no file that it fails to read."""
    remedy = f"Resume from an earlier checkpoint, or delete {checkpoint}."
    if any(checkpoint.glob("rng_state*.pth")) and not any(checkpoint.glob("global_step*")):  # DeepSpeed's folder
        for name in ("optimizer", "scheduler"):
            if not any(checkpoint.glob(f"*{name}*")):
                raise ValueError(f"{checkpoint / name}.pt is missing, so the run cannot go on as it was. {remedy}")
    patterns = ("config.json", STATE_FILE, "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth")
    require_intact([*weights_in(checkpoint), *(path for name in patterns for path in checkpoint.glob(name))], remedy)
    if best := _state(checkpoint).get("best_model_checkpoint"):
        require_intact(weights_in(Path(best)), "It is the best model so far. Restore it, or train anew.")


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

    if saved.notes.get("global_step") != _state(Path(checkpoint)).get("global_step"):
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
