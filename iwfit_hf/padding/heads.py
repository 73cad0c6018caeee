"""Finds which states a head reads, and lets a language model's head run on the packed sequence."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig

from ..step.tasks import IGNORE_INDEX
from .architectures import ARCHITECTURES
from .eligibility import Head
from .packing import PackedBatch

# A language model's head runs on the packed sequence only if these are all the tensors that the model is given.
LANGUAGE_MODEL_INPUTS = {
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "token_type_ids",
    "labels",
    "num_items_in_batch",
}


def needed_positions(
    head: Head, config: PreTrainedConfig, real: Tensor, input_ids: Tensor | None, model_inputs: Mapping[str, object]
) -> Tensor:
    """Return True where the head or the loss reads a state, or where there is a label. `real` is the boolean mask."""
    causal = ARCHITECTURES[config.model_type].causal
    needed = torch.zeros_like(real)

    if head in (Head.CLASSIFIER, Head.DECLARED) and not causal:
        needed[:, 0] = True
    elif head is Head.CLASSIFIER and (input_ids is None or config.pad_token_id is None):
        needed[:, -1] = True
    elif head is Head.CLASSIFIER:  # it goes by the config's pad token, which need not be the one that the mask hides
        columns = torch.arange(real.shape[1], device=real.device)
        needed = columns == (columns * (input_ids != config.pad_token_id)).argmax(dim=1, keepdim=True)

    if head is not Head.CLASSIFIER:
        for name in ("labels", "shift_labels"):
            labels = model_inputs.get(name)
            if isinstance(labels, Tensor) and labels.shape == real.shape:
                labelled = labels.to(real.device) != IGNORE_INDEX
                needed |= labelled
                if name == "labels" and (head is Head.CAUSAL_LM or (head is Head.DECLARED and causal)):
                    needed[:, :-1] |= labelled[:, 1:]
    return needed


def head_accepts_packed(head: Head, config: PreTrainedConfig, model_inputs: Mapping[str, object]) -> bool:
    """Whether the model's head and loss can run on packed tokens. That pays where the outputs span a vocabulary."""
    if head not in (Head.MASKED_LM, Head.CAUSAL_LM) or getattr(config, "sparse_prediction", False):
        return False
    if model_inputs.get("return_dict") is False or not config.return_dict:
        return False
    return all(name in LANGUAGE_MODEL_INPUTS for name, value in model_inputs.items() if isinstance(value, Tensor))


def pack_labels(head: Head, packing: PackedBatch, labels: Tensor) -> Tensor:
    """Pack a language model's labels as its tokens are packed."""
    packed = packing.pack(labels)
    if head is Head.CAUSAL_LM:  # or one row's last token would be asked for the next row's first
        packed = packed.masked_fill(packing.columns == 0, IGNORE_INDEX)
    return packed


def unpack_output(packing: PackedBatch, packed: Tensor) -> Tensor:
    """Give an output with one entry a token its usual shape. TRL's have no entry for a row's last column."""
    if packed.shape[1] == len(packing.positions):
        return packing.unpack(packed)
    return packing.unpack(F.pad(packed, (0, 1)))[:, :-1]
