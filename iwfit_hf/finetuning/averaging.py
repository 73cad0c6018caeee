"""A moving average of the parameters, which stands in for them whenever the model is scored or saved."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import TrainerControl, TrainerState, TrainingArguments

from ..files import atomically
from ..messages import refuse_newer_format, warn
from .groups import named_parameters
from .technique import Technique

FORMAT_VERSION = 1
FILE_NAME = "parameter_average.safetensors"
_EARLY_STEPS, _STRIDE = 64, 4


def averaging_rate(step: int) -> float:
    """The new parameters' share of the average after that optimizer step, counted from 1.

    A step's weight grows with the cube of its number (Shamir and Zhang 2013), so the average lags by a fifth of the
    run so far, however long that is. After the early steps, every fourth stands for the three before it, since a pass
    over all the parameters is dear beside a small model's step.
    """
    stride = 1 if step <= _EARLY_STEPS else _STRIDE
    return 0.0 if step % stride else 1 - math.comb(step - stride + 3, 4) / math.comb(step + 3, 4)


def _read(path: Path, parameters: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    try:
        with safe_open(path, framework="pt") as file:
            version = int((file.metadata() or {})["format_version"])
            names = [name.removeprefix(part) for name in file.keys() if name.startswith(part)]  # noqa: SIM118
            found = {name: file.get_tensor(part + name) for name in names}
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged ({error}). Use an earlier checkpoint, or delete the file to go on from the average."
        ) from error
    refuse_newer_format(path, version, FORMAT_VERSION)
    if wrong := [name for name in found if name not in parameters or parameters[name].shape != found[name].shape]:
        raise ValueError(f"{path} has {wrong[0]}, which does not fit this model. Resume with the model that made it.")
    return found


class ParameterAverage(Technique):
    """Does nothing unless `enabled`, except that a resume from an averaged run gets back the live parameters."""

    def __init__(self, model: nn.Module, enabled: bool, resume_from: Path | None) -> None:
        self.model, self.enabled, self.resume_from = model, enabled, resume_from
        self.live: dict[str, Tensor] = {}
        self.average: dict[str, Tensor] = {}
        self._applied = False

    @torch.no_grad()
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        parameters = named_parameters(self.model)
        if self.enabled:
            self.live = {name: part for name, part in parameters.items() if part.requires_grad}
            self.average = {  # in half precision, the small late updates would be rounded away
                name: part.detach().to(torch.promote_types(part.dtype, torch.float32), copy=True)
                for name, part in self.live.items()
            }
        if self.resume_from and (path := self.resume_from / FILE_NAME).exists():
            owners: dict[str, Mapping[str, Tensor]] = {"live.": parameters, "average.": self.average}
            for part, own in owners.items():
                for name, saved in _read(path, parameters, part).items():
                    if name in own:
                        own[name].copy_(saved)
        elif self.resume_from and self.enabled:
            warn(f"{self.resume_from.parent} has no parameter average. One starts from that checkpoint's model.")

    @torch.no_grad()
    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if rate := averaging_rate(state.global_step + 1):
            for name, average in self.average.items():
                average.lerp_(self.live[name].to(average.dtype), rate)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not (args.load_best_model_at_end and state.best_model_checkpoint):  # which is an average already
            self._load(self.average)
        self.live, self.average = {}, {}

    @torch.no_grad()
    def _load(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.live[name].copy_(value)

    @contextmanager
    def for_evaluation(self) -> Iterator[None]:
        """The model holds the average meanwhile, and the live parameters wait on the CPU."""
        if self._applied:
            yield
            return
        waiting = {name: part.detach().to("cpu", copy=True) for name, part in self.live.items()}
        try:
            self._applied = True
            self._load(self.average)
            yield
        finally:
            self._load(waiting)
            self._applied = False

    def save(self, folder: Path, resumable: bool) -> None:
        (folder / FILE_NAME).unlink(missing_ok=True)  # an earlier run may have had a checkpoint of the same name
        if self.average and resumable:
            tensors = {
                f"{part}.{name}": value.detach().cpu().contiguous()
                for part, values in [("live", self.live), ("average", self.average)]
                for name, value in values.items()
            }
            with atomically(folder / FILE_NAME) as partial:
                save_file(tensors, partial, {"format_version": str(FORMAT_VERSION)})
