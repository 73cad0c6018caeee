"""Finds the columns of a batch that each row uses. The others are its padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import unwrap_peft_model

from ..tasks.base import IGNORE


@dataclass(frozen=True)
class Layout:
    """How a model reads a batch."""

    label_name: str  # what the loss is taken against
    label_names: frozenset[str]  # all that may hold targets
    causal: bool  # whether the model's class is that of a causal language model
    encoder_decoder: bool

    @classmethod
    def of(cls, model: nn.Module, label_names: Sequence[str]) -> "Layout":
        bare = unwrap_peft_model(model)
        encoder_decoder = bool(getattr(getattr(bare, "config", None), "is_encoder_decoder", False))
        causal = not encoder_decoder and any(
            name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() or name.endswith(("CausalLM", "ConditionalGeneration"))
            for name in (kind.__name__ for kind in type(bare).__mro__)
        )
        name = label_names[0] if len(label_names) == 1 else "labels"
        return cls(name, frozenset([*label_names, "labels", "shift_labels"]), causal, encoder_decoder)

    def token_inputs(self, batch: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """The inputs whose columns are those of the attention mask, and those whose columns are a decoder's."""
        tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor) and value.ndim > 1}
        targets = [name for name in tensors if name in self.label_names and not tensors[name].is_floating_point()]
        decoders = [name for name in tensors if self.encoder_decoder and (name in targets or "decoder_" in name)]
        shape = batch["attention_mask"].shape
        own = [name for name in tensors if name in targets or name not in self.label_names]
        own = [name for name in own if name not in decoders and tensors[name].shape[: len(shape)] == shape]
        return own, decoders if "labels" in decoders else []

    def extents(self, batch: Mapping[str, Any]) -> np.ndarray | None:
        """For each row: its first column, the end of its columns, and the end of its decoder's columns."""
        mask = batch.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.ndim not in (2, 3) or not mask.numel():
            return None
        own, decoders = self.token_inputs(batch)
        if set(own) <= {"attention_mask", *self.label_names} or (decoders and len(batch["labels"]) != len(mask)):
            return None
        used: Any = (mask != 0).cpu().numpy()
        for name in set(own).intersection(self.label_names):  # a target on padding counts in the stock loss
            targets = (batch[name] != IGNORE).reshape(*mask.shape, -1).any(-1).cpu().numpy()
            used |= targets
            if self.causal:
                used[..., :-1] |= targets[..., 1:]
        used = used.reshape(len(used), -1, used.shape[-1]).any(1)  # over the choices, if a row has several
        decoded = used
        if decoders:
            decoded = (batch["labels"] != IGNORE).reshape(*batch["labels"].shape[:2], -1).any(-1).cpu().numpy()
        # A row that uses no column at all keeps them all.
        return np.stack([used.argmax(1), *(one.shape[1] - one[:, ::-1].argmax(1) for one in (used, decoded))], 1)
