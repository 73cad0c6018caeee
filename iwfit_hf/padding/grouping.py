"""Runs an encoder once for each group of rows, for architectures whose layers cannot take a packed sequence."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ..utils.workarounds import replaced
from .attention import current_plan


@contextmanager
def grouping_rows(encoder: nn.Module) -> Iterator[None]:
    """Within this context, the encoder runs once for each group whenever `current_plan` has a packing."""
    with replaced(encoder, forward=partial(_forward_by_groups, encoder.forward)):
        yield


def _forward_by_groups(
    forward: Callable[..., BaseModelOutput | tuple],
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    **options: object,
) -> BaseModelOutput | tuple:
    plan = current_plan.get()
    if plan is None or plan.packing is None or attention_mask is None:
        return forward(hidden_states, attention_mask, **options)

    packing = plan.packing
    sizes = [group.rows * group.width for group in packing.groups]
    parts = packing.pack(hidden_states).split(sizes, dim=1)
    outputs = []
    for group, part, token_rows in zip(packing.groups, parts, packing.rows.split(sizes)):
        rows = token_rows[:: group.width]
        if attention_mask.ndim == 2:
            mask = attention_mask[rows, : group.width]
        else:
            mask = attention_mask[rows, :, : group.width, : group.width]
        states = forward(part.view(group.rows, group.width, -1), mask, **options)[0]
        outputs.append(states.flatten(0, 1))
    last = packing.unpack(torch.cat(outputs).unsqueeze(0))

    # DeBERTa always asks its encoder for all layers' states, and takes the last of them.
    output = BaseModelOutput(last, hidden_states=(last,) if options.get("output_hidden_states") else None)
    return output if options.get("return_dict", True) else output.to_tuple()
