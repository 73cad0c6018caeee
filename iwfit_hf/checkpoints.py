"""Finds and checks a checkpoint, and loads all of its weights or fails."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict

from .utils.files import require_intact, weight_files
from .utils.messages import InputError, listing, warn
from .utils.workarounds import write_count

STATE_FILE = "trainer_state.json"


def read_trainer_state(checkpoint: str | Path) -> dict[str, Any]:
    """Return the checkpoint's `TrainerState` as a dict, which is empty if the file is missing or damaged."""
    try:
        return dict(json.loads(Path(checkpoint, STATE_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _file_names(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("[!.]*")}


def _is_complete(checkpoint: Path) -> bool:
    """Whether the checkpoint was written to its end, and has not been partly deleted since."""
    state = read_trainer_state(checkpoint)  # Trainer writes it last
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

    best_checkpoint = read_trainer_state(checkpoint).get("best_model_checkpoint")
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


def whole_model_files(checkpoint: str) -> list[Path]:
    """Return the files that hold a whole model's weights. The checkpoint of an adapter has none."""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        for pattern in (f"{stem}.{suffix}", f"{stem}-?????-of-?????.{suffix}"):
            if files := sorted(Path(checkpoint).glob(pattern)):
                return files
    return []


def load_weights(model: nn.Module, checkpoint: str) -> None:
    """Load a checkpoint's weights, after checking that it has all of the model's.

    `save_pretrained` undoes what `from_pretrained` has renamed or merged, such as bert-base-uncased's `gamma` and
    `beta`. `Trainer` loads by name alone, and so skips those weights.
    """
    saved = {name: tensor for file in whole_model_files(checkpoint) for name, tensor in load_state_dict(file).items()}
    own = model.state_dict()
    weights: Mapping[str, Tensor] = saved
    if isinstance(model, PreTrainedModel):
        names = {id(tensor): name for name, tensor in own.items()}
        as_saved = revert_weight_conversion(model, own)
        own_names = {name: names.get(id(tensor)) for name, tensor in as_saved.items()}  # None if the values change
        weights = {own_names.get(name) or name: tensor for name, tensor in saved.items()}
        has_other_names = bool(weights.keys() - own.keys()) and bool(_missing_weights(model, weights))
        if has_other_names or None in own_names.values():
            weights = _converted_weights(model, checkpoint)
    missing = _missing_weights(model, weights)
    if missing:
        raise InputError(f"{checkpoint} lacks the weights {listing(missing)}. Use the model that it was made with.")
    model.load_state_dict(weights, strict=False)


def _converted_weights(model: PreTrainedModel, checkpoint: str) -> dict[str, Tensor]:
    """Return the checkpoint's weights as `from_pretrained` converts them, without any that it has to initialize."""
    loaded, info = type(model).from_pretrained(checkpoint, dtype="auto", output_loading_info=True)
    return {name: tensor for name, tensor in loaded.state_dict().items() if name not in info["missing_keys"]}


def _missing_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> list[str]:
    """Return the names that `weights` lacks. Tied weights are saved once, and a model may save some never."""
    own = model.state_dict(keep_vars=True)
    present = {id(own[name]) for name in own.keys() & weights.keys()}
    never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return [name for name, tensor in own.items() if id(tensor) not in present and name not in never_saved]


@contextmanager
def requiring_trained_weights(model: nn.Module, checkpoint: str) -> Iterator[None]:
    """Raise unless the context writes to every trainable parameter. PEFT saves only those of its adapter."""
    before = {name: (weight, write_count(weight)) for name, weight in model.named_parameters() if weight.requires_grad}
    yield
    missing = [
        name
        for name, weight in model.named_parameters()
        if name in before and before[name][0] is weight and before[name][1] == write_count(weight)
    ]
    if missing:
        raise InputError(
            f"{checkpoint} lacks the trained weights {listing(missing)}. With PEFT, list the modules that train "
            "beside the adapter in modules_to_save, or freeze them."
        )
