"""A moving average of the parameters, which replaces them whenever the model is evaluated or saved."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import TrainerControl, TrainerState, TrainingArguments

from ..utils.files import atomically
from ..utils.messages import InputError, refuse_newer_format, warn
from . import Technique
from .layer_groups import named_parameters

FORMAT_VERSION = 1
FILE_NAME = "parameter_average.safetensors"
_EARLY_STEPS = 64
_STRIDE = 4


def averaging_rate(step: int) -> float:
    """Return the rate at which the average moves towards the parameters after an optimizer step, counted from 1.

    A step's weight in the average grows with the cube of its number (Shamir and Zhang 2013), so the average lags by a
    fifth of the run so far. After the early steps only every fourth step updates it, at the joint rate of all four,
    since a pass over all the parameters is costly beside a small model's step.
    """
    stride = 1 if step <= _EARLY_STEPS else _STRIDE
    if step % stride != 0:
        return 0.0
    return 1 - math.comb(step - stride + 3, 4) / math.comb(step + 3, 4)


def _read_tensors(path: Path, prefix: str, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Read the tensors whose names start with `prefix`, and check that each fits one of `parameters`."""
    try:
        with safe_open(path, framework="pt") as file:
            version = int((file.metadata() or {})["format_version"])
            names = [name.removeprefix(prefix) for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            tensors = {name: file.get_tensor(prefix + name) for name in names}
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Use an earlier checkpoint, or delete the file to go on from the average."
        ) from error
    refuse_newer_format(path, version, FORMAT_VERSION)
    for name, tensor in tensors.items():
        if name not in parameters or parameters[name].shape != tensor.shape:
            raise InputError(f"{path} has {name}, which does not fit this model. Resume with the model that made it.")
    return tensors


class ParameterAverage(Technique):
    """Keeps the average beside the *live* parameters, which are those that the optimizer updates.

    A checkpoint's model holds the average, so the live parameters are saved in a file of their own.

    Args:
        model: The model that is trained.
        enabled: If False, no average is kept, but a resume from an averaged run still restores the live parameters.
        resume_from: The private folder of the checkpoint to resume from.
    """

    def __init__(self, model: nn.Module, enabled: bool, resume_from: Path | None) -> None:
        self.model = model
        self.enabled = enabled
        self.resume_from = resume_from
        self.live: dict[str, Tensor] = {}
        self.average: dict[str, Tensor] = {}
        self._model_holds_average = False

    @torch.no_grad()
    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        parameters = named_parameters(self.model)
        if self.enabled:
            self.live = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
            for name, parameter in self.live.items():
                # In half precision, the small late updates would be rounded away.
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                self.average[name] = parameter.detach().to(dtype, copy=True)
        if self.resume_from is None:
            return
        path = self.resume_from / FILE_NAME
        if path.exists():
            for name, saved in _read_tensors(path, "live.", parameters).items():
                parameters[name].copy_(saved)
            for name, saved in _read_tensors(path, "average.", parameters).items():
                if name in self.average:
                    self.average[name].copy_(saved)
        elif self.enabled:
            warn(f"{self.resume_from.parent} has no parameter average. One starts from that checkpoint's model.")

    @torch.no_grad()
    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        rate = averaging_rate(state.global_step + 1)
        if rate > 0:
            for name, average in self.average.items():
                average.lerp_(self.live[name].to(average.dtype), rate)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        loaded_best_checkpoint = args.load_best_model_at_end and state.best_model_checkpoint
        if not loaded_best_checkpoint:  # a checkpoint's model is an average already
            self._copy_into_model(self.average)
        self.live = {}
        self.average = {}

    @torch.no_grad()
    def _copy_into_model(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.live[name].copy_(value)

    @contextmanager
    def for_evaluation(self) -> Iterator[None]:
        """Put the average into the model temporarily, and keep the live parameters on the CPU. It may be nested."""
        if self._model_holds_average:
            yield
            return
        live_on_cpu = {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.live.items()}
        try:
            self._model_holds_average = True
            self._copy_into_model(self.average)
            yield
        finally:
            self._copy_into_model(live_on_cpu)
            self._model_holds_average = False

    def save(self, folder: Path, resumable: bool) -> None:
        path = folder / FILE_NAME
        path.unlink(missing_ok=True)  # an earlier run may have had a checkpoint of the same name
        if not self.average or not resumable:
            return
        tensors = {}
        for name, average in self.average.items():
            tensors[f"live.{name}"] = self.live[name].detach().cpu().contiguous()
            tensors[f"average.{name}"] = average.cpu().contiguous()
        with atomically(path) as temporary:
            save_file(tensors, temporary, {"format_version": str(FORMAT_VERSION)})
