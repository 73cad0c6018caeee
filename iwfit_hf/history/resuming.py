"""Finds and checks the checkpoint to resume from, and restores its loss history."""

import json
from pathlib import Path
from typing import Any

from ..utils.files import require_intact, weight_files
from ..utils.messages import InputError, warn
from .history import LossHistory
from .storage import history_path
from .table import SCRATCH_SLOT

STATE_FILE = "trainer_state.json"


def _read_trainer_state(checkpoint: Path) -> dict[str, Any]:
    """Return the checkpoint's `TrainerState` as a dict, which is empty if the file is missing or damaged."""
    try:
        return dict(json.loads((checkpoint / STATE_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _file_names(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("[!.]*")}


def _is_complete(checkpoint: Path) -> bool:
    """Whether the checkpoint was written to its end, and has not been partly deleted since."""
    state = _read_trainer_state(checkpoint)  # Trainer writes it last
    if "global_step" not in state or (checkpoint / "checkpoint-is-incomplete.txt").exists():
        return False
    best_checkpoint = state.get("best_model_checkpoint")
    if best_checkpoint and state["global_step"] >= state["max_steps"]:
        # At its end a run deletes its last checkpoint if another is the best, and may have been killed doing so.
        return _file_names(Path(best_checkpoint)) <= _file_names(checkpoint)
    return True


def last_complete_checkpoint(output_dir: str) -> str | None:
    """Return the complete checkpoint with the highest step, or None.

    `Trainer` would take the highest step even if the process was killed while writing that checkpoint.
    """
    steps = {}
    for path in Path(output_dir).glob("checkpoint-*"):
        step = path.name.removeprefix("checkpoint-")
        if step.isdigit():
            steps[path] = int(step)
    for path in sorted(steps, key=steps.__getitem__, reverse=True):
        if _is_complete(path):
            return str(path)
        warn(f"{path} was not written to its end, and is passed over.")
    return None


def check_checkpoint_files(checkpoint: Path) -> None:
    """Raise `InputError` if a file that a resume needs is missing or damaged.

    `Trainer` would silently start a new optimizer, and its errors do not name the file that it failed to read.
    """
    remedy = f"Resume from an earlier checkpoint, or delete {checkpoint}."
    is_resumable = any(checkpoint.glob("rng_state*.pth"))  # it is not under `save_only_model`
    is_from_deepspeed = any(checkpoint.glob("global_step*"))  # which keeps the optimizer in that folder
    if is_resumable and not is_from_deepspeed:
        for name in ("optimizer", "scheduler"):
            if not any(checkpoint.glob(f"*{name}*")):
                raise InputError(f"{checkpoint / name}.pt is missing, so the run cannot go on as it was. {remedy}")

    files = list(weight_files(checkpoint))
    for pattern in ("config.json", STATE_FILE, "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth"):
        files.extend(checkpoint.glob(pattern))
    require_intact(files, remedy)

    best_checkpoint = _read_trainer_state(checkpoint).get("best_model_checkpoint")
    if best_checkpoint:
        require_intact(weight_files(Path(best_checkpoint)), "It is the best model so far. Restore it, or train anew.")


def checkpoint_to_resume(requested: str | bool | None, output_dir: str) -> str | None:
    """Return the folder that `Trainer.train`'s `resume_from_checkpoint` stands for, after checking it for damage."""
    if not requested:
        return None
    checkpoint = last_complete_checkpoint(output_dir) if requested is True else requested
    if checkpoint is None:
        raise InputError(f"{output_dir} has no complete checkpoint. Train without resuming.")
    check_checkpoint_files(Path(checkpoint))
    return checkpoint


def load_resumed_history(checkpoint: str, fresh: LossHistory, is_stream: bool) -> LossHistory:
    """Return the checkpoint's history, with its rows in the order of the current training set.

    Args:
        checkpoint: The folder to resume from.
        fresh: The empty history that a new run on the current training set would start with.
        is_stream: Whether the training set is an `IterableDataset`.
    """
    path = history_path(checkpoint)
    if not path.exists():
        warn(f"{checkpoint} has no loss history, as with the stock Trainer's. The history starts empty from here.")
        return fresh
    saved = LossHistory.load(checkpoint)

    global_step = _read_trainer_state(Path(checkpoint)).get("global_step")
    mismatch = _describe_mismatch(saved, fresh, global_step, is_stream)
    if mismatch:
        raise InputError(
            f"The loss history {path} {mismatch}. Resume with the data and id_column that it was made with, or delete "
            "the file to go on with an empty history."
        )
    if not is_stream and fresh.table.ids is not None and saved.table.ids != fresh.table.ids:
        saved.table.reorder(fresh.table.ids)
        warn("The rows are in another order than at the checkpoint. Their histories follow their ids.")
    if fresh.table.traces is not None and saved.table.traces is None:
        warn(f"{checkpoint} was saved without keep_traces, so this run keeps none either.")
    saved.notes.rule = fresh.notes.rule
    saved.notes.group_column = fresh.notes.group_column
    saved.notes.order_digest = fresh.notes.order_digest
    return saved


def _describe_mismatch(saved: LossHistory, fresh: LossHistory, global_step: int | None, is_stream: bool) -> str | None:
    """Return why the saved history does not belong to this checkpoint and training set, or None if it does."""
    saved_ids = saved.table.ids
    current_ids = fresh.table.ids
    if saved.notes.global_step != global_step:
        return f"is from step {saved.notes.global_step}, which is not this checkpoint's"
    if saved_ids is None and current_ids is not None:
        return "has no ids, and this run has an id_column"
    if saved_ids is not None and current_ids is None:
        return "was kept by an id_column"
    if is_stream:
        if saved_ids is None and len(saved) > 0:
            return "was kept by row position, which a stream does not have"
        return None
    if len(saved) != len(fresh):
        return f"has {len(saved):,} rows, and the training set has {len(fresh):,}"
    if current_ids is None and _digests_differ(saved.notes.order_digest, fresh.notes.order_digest):
        return (
            "is kept by position, and the training rows were changed or reordered, so they would get other rows' "
            "histories. A run with an id_column can be resumed in any order"
        )
    if current_ids is not None and saved_ids != current_ids:
        is_unknown = saved.table.slots_of(current_ids) == SCRATCH_SLOT
        if is_unknown.any():
            return f"has other ids than the training set: it lacks {current_ids[is_unknown.argmax()]!r}"
    return None


def _digests_differ(first: int | None, second: int | None) -> bool:
    """Whether both digests exist and differ. A data set without stored token ids has none."""
    return first is not None and second is not None and first != second
