"""Runs the upper layers of a BERT or RoBERTa on the stored states of its frozen lower layers, and in bfloat16."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.trainer_utils import unwrap_peft_model

from ..padding.planning import group_rows
from ..utils.messages import InputError, listing
from ..utils.workarounds import replaced
from .config import FineTuningConfig
from .mean_pooling import POOLERS, can_read_mean

MAX_STORED_BYTES = 2**30  # the states of further rows are computed anew each time
# With any of these, a call needs more of the lower layers than their last states, or they depend on more than tokens.
_NEED_ALL_LAYERS = ("inputs_embeds", "position_ids", "output_hidden_states", "output_attentions")


class StoredStates:
    """The frozen layers' output for each row that they have read, on the CPU and by the row's tokens.

    Deep copies of a model share one store. A pickled model leaves its states behind.
    """

    def __init__(self) -> None:
        self.by_tokens: dict[bytes, Tensor] = {}
        self.num_bytes = 0
        self.checksums: list[float] = []  # of the parameters that made the states

    def __deepcopy__(self, memo: dict) -> "StoredStates":
        return self

    def __reduce__(self) -> tuple:
        return StoredStates, ()

    def clear(self) -> None:
        self.by_tokens = {}
        self.num_bytes = 0

    def add(self, tokens: bytes, states: Tensor) -> None:
        if tokens not in self.by_tokens and self.num_bytes + states.nbytes <= MAX_STORED_BYTES:
            self.by_tokens[tokens] = states.to("cpu", copy=True)
            self.num_bytes += states.nbytes


def stored_states(model: PreTrainedModel) -> StoredStates:
    """Return the model's store. Copies that are made after the first call share it."""
    return vars(model.base_model).setdefault("iwfit_stored_states", StoredStates())


def is_faster_in_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for bfloat16. Without them it is emulated, far more slowly than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # torch has no public way to ask this of a CPU in all the versions that we support.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001


@contextmanager
def upper_layers(model: nn.Module, finetuning: FineTuningConfig) -> Iterator[None]:
    """Within this context, the model's forward pass follows `finetuning.bf16_steps`, and reuses frozen layers' states.

    Entering again from inside changes nothing. The model must not be sharded, replicated by DataParallel or compiled.
    """
    inner: PreTrainedModel = unwrap_peft_model(model)
    is_supported = isinstance(inner, PreTrainedModel) and can_read_mean(inner.config)
    if finetuning.bf16_steps and not is_supported:
        raise InputError(f"bf16_steps is for the model types {listing(POOLERS)}. Use the argument bf16 instead.")
    with ExitStack() as stack:
        if is_supported:
            backbone = inner.base_model
            if finetuning.bf16_steps and "forward" not in vars(backbone.encoder):
                forward = partial(_training_in_bf16, backbone.encoder, backbone.encoder.forward)
                stack.enter_context(replaced(backbone.encoder, forward=forward))
            # The adversarial pass moves the embeddings, so it needs all the layers.
            if isinstance(finetuning.freeze, int) and not finetuning.adversarial and "forward" not in vars(backbone):
                lower_layers = LowerLayers(backbone, finetuning.freeze)
                stack.enter_context(replaced(backbone, forward=lower_layers.forward_from_states))
        yield


def _training_in_bf16(encoder: nn.Module, forward: Callable, states: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not encoder.training:
        return forward(states, *args, **kwargs)
    with torch.autocast(states.device.type, torch.bfloat16):
        return forward(states, *args, **kwargs)


class LowerLayers:
    """A backbone's embeddings and its first `count` layers. They run without dropout, and in their own precision."""

    def __init__(self, backbone: PreTrainedModel, count: int) -> None:
        self.backbone = backbone
        self.stock_forward = backbone.forward
        self.layers = backbone.encoder.layer[:count]
        self.modules = nn.ModuleList([backbone.embeddings, *self.layers])
        self.store = stored_states(backbone)
        checksums = torch.stack([parameter.detach().sum() for parameter in self.modules.parameters()]).tolist()
        if checksums != self.store.checksums:
            self.store.clear()
            self.store.checksums = checksums

    def forward_from_states(self, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """Call the backbone with the states in place of its embeddings, and with the lower layers passing them on."""
        options = {name: kwargs.get(name, getattr(self.backbone.config, name, None)) for name in _NEED_ALL_LAYERS}
        if input_ids is None or args or any(value is not None and value is not False for value in options.values()):
            return self.stock_forward(input_ids, *args, **kwargs)
        states = self._states(input_ids, kwargs.get("attention_mask"), kwargs.get("token_type_ids"))
        with ExitStack() as stack:
            stack.enter_context(replaced(self.backbone.embeddings, forward=lambda *_, **__: states))
            for layer in self.layers:
                stack.enter_context(replaced(layer, forward=lambda hidden_states, *_, **__: hidden_states))
            return self.stock_forward(input_ids, **kwargs)

    def _states(self, input_ids: Tensor, mask: Tensor | None, token_types: Tensor | None) -> Tensor:
        """Return the states (batch, width, hidden size), with zeros after each row's last real token."""
        mask = torch.ones_like(input_ids) if mask is None else mask.long()
        token_types = torch.zeros_like(input_ids) if token_types is None else token_types
        inputs = torch.stack([input_ids, mask, token_types], dim=2)
        on_host = inputs.int().cpu().numpy()
        width = input_ids.shape[1]
        lengths = width - on_host[:, ::-1, 1].argmax(axis=1)
        keys = [row[:length].tobytes() for row, length in zip(on_host, lengths)]
        rows = {key: self.store.by_tokens[key] for key in keys if key in self.store.by_tokens}

        missing = np.flatnonzero([key not in rows for key in keys])
        hidden_size = self.backbone.config.hidden_size
        for group in group_rows(lengths[missing], hidden_size, by_groups=True):
            indices = missing[group]
            computed = self._compute(*inputs[indices, : lengths[indices].max()].unbind(dim=2)).cpu()
            for index, row_states in zip(indices, computed):
                rows[keys[index]] = row_states[: lengths[index]]
                self.store.add(keys[index], rows[keys[index]])

        states = torch.zeros(len(keys), width, hidden_size, dtype=self.backbone.dtype)
        for index, key in enumerate(keys):
            states[index, : lengths[index]] = rows[key]
        return states.to(input_ids.device)

    @torch.no_grad()
    def _compute(self, input_ids: Tensor, mask: Tensor, token_types: Tensor) -> Tensor:
        self.modules.eval()
        try:
            with torch.autocast(input_ids.device.type, enabled=False):
                states = self.backbone.embeddings(input_ids=input_ids, token_type_ids=token_types)
                bias = (1 - mask[:, None, None, :]).to(states.dtype) * torch.finfo(states.dtype).min
                for layer in self.layers:
                    states = layer.forward(states, bias)  # without the hooks that pack a whole batch
                return states
        finally:
            self.modules.train(self.backbone.training)
