"""Runs a stack of layers on a packed sequence, through transformers' interfaces for masks and for attention.

The mask function returns a `PackedMask`, which the model hands to each layer and on to the attention function. So a
layer that gradient checkpointing runs again finds all that it needs in its arguments. Where the layers cannot
take a packed sequence, `grouping_rows` runs the whole encoder once for each group.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_outputs import BaseModelOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..utils.workarounds import replaced
from .eligibility import ARCHITECTURES, PREFIX, STOCK_ATTENTIONS, stock_attention_name
from .planning import PackedBatch


@dataclass(frozen=True)
class BatchPlan:
    """What is known of a batch once its mask has been read."""

    has_padding: bool
    packing: PackedBatch | None  # None if it runs whole


# The plan of the backbone that is running. Its masks are built with no argument that could carry it.
current_plan: ContextVar[BatchPlan | None] = ContextVar("current_plan", default=None)


class PackedMask:
    """A packing, with the model's stock mask for each of its groups. It is no dataclass, which FSDP would copy.

    A layer that is given only the rows' first tokens finds all tokens' states in `context`, for its keys and values.
    """

    def __init__(self, packing: PackedBatch, group_masks: list[Tensor | None], context: Tensor | None = None) -> None:
        self.packing = packing
        self.group_masks = group_masks
        self.context = context


@contextmanager
def packing_layers(config: PreTrainedConfig, layers: Sequence[nn.Module], first_token_only: bool) -> Iterator[None]:
    """Within this context, the layers run on a packed sequence whenever `current_plan` has a packing.

    With `first_token_only`, the last layer then returns the shape (batch, 1, hidden size).
    """
    # `set_attn_implementation` reads the model's source file, which is too slow for each step.
    original = config._attn_implementation  # noqa: SLF001
    with ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(_pack_inputs, index == 0), with_kwargs=True))
        if first_token_only:
            hooks.enter_context(layers[-1].register_forward_pre_hook(_select_first_tokens, with_kwargs=True))
        hooks.enter_context(layers[-1].register_forward_hook(_unpack_output, with_kwargs=True, prepend=True))
        config._attn_implementation = PREFIX + stock_attention_name(config)  # noqa: SLF001
        try:
            yield
        finally:
            config._attn_implementation = original  # noqa: SLF001


def packing_dropout(dropout: nn.Module) -> AbstractContextManager:
    """Return a context in which a dropout before the layers draws no random numbers for padding, on a CPU."""
    stock_forward = dropout.forward

    def forward(states: Tensor) -> Tensor:
        plan = current_plan.get()
        if plan is None or plan.packing is None or not (dropout.training and dropout.p and states.is_cpu):
            return stock_forward(states)
        return plan.packing.unpack(stock_forward(plan.packing.pack(states)))

    return replaced(dropout, forward=forward)


def _find_mask(args: tuple, kwargs: dict) -> PackedMask | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, PackedMask)), None)


def _pack_inputs(is_first: bool, layer: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
    mask = _find_mask(args, kwargs)
    if mask is None:
        return None
    if is_first:
        args = (mask.packing.pack(args[0]), *args[1:])
    if kwargs.get("position_embeddings") is not None:
        kwargs = kwargs | {"position_embeddings": tuple(map(mask.packing.pack, kwargs["position_embeddings"]))}
    return args, kwargs


def _select_first_tokens(layer: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
    """Give the layer the rows' first tokens as its sequence, and the whole sequence inside its mask."""
    mask = _find_mask(args, kwargs)
    if mask is None:
        return None
    states, *others = args
    first_rows = [None if group_mask is None else group_mask[:, :, :1] for group_mask in mask.group_masks]
    new_mask = PackedMask(mask.packing, first_rows, context=states)
    others = [new_mask if value is mask else value for value in others]
    kwargs = {name: new_mask if value is mask else value for name, value in kwargs.items()}
    return (states.index_select(1, mask.packing.first_tokens), *others), kwargs


def _unpack_output(layer: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor | None:
    mask = _find_mask(args, kwargs)
    if mask is None:
        return None
    if mask.context is not None:
        return output[0].index_select(0, mask.packing.row_order).unsqueeze(1)
    return mask.packing.unpack(output)


def _make_mask(stock_name: str, **options: object) -> Tensor | PackedMask | None:
    """Build the stock mask for each group of the current plan, or for the whole batch if it is not packed."""
    make_stock_mask = ALL_MASK_ATTENTION_FUNCTIONS[stock_name]
    plan = current_plan.get()
    if plan is None:
        return make_stock_mask(**options)

    def make(padding_mask: object, **sizes: int) -> Tensor | None:
        changes = {"attention_mask": padding_mask, **sizes}
        if padding_mask is not None:  # or it would wait for the device, to learn that there is padding
            changes.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return make_stock_mask(**options | changes)

    if plan.packing is None:
        return make(options["attention_mask"] if plan.has_padding else None)
    masks = [
        make(group.mask, batch_size=group.rows, q_length=group.width, kv_length=group.width)
        for group in plan.packing.groups
    ]
    return PackedMask(plan.packing, masks)


def _attend(
    stock_name: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | PackedMask | None,
    **options: object,
) -> tuple[Tensor, Tensor | None]:
    """Call the model's stock attention for each group. A packed query is (1, heads, tokens, head size)."""
    attend: Callable[..., tuple[Tensor, Tensor | None]]
    if stock_name == "eager":
        attend = sys.modules[module.forward.__module__].eager_attention_forward
    else:
        attend = ALL_ATTENTION_FUNCTIONS[stock_name]
    if not isinstance(attention_mask, PackedMask):
        return attend(module, query, key, value, attention_mask, **options)

    packing = attention_mask.packing

    def attend_by_group(queries: Sequence[Tensor], keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        groups = zip(queries, keys, values, attention_mask.group_masks)
        outputs = [attend(module, *group, **options)[0].flatten(0, 1) for group in groups]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).unsqueeze(0)

    if attention_mask.context is not None:  # the layer's keys and values are only those of the first tokens
        return _attend_from_first_tokens(attend_by_group, module, query, attention_mask.context, packing), None
    output = attend_by_group(*(_by_group(states.transpose(1, 2), packing) for states in (query, key, value)))
    return output if packing.token_slots is None else output.index_select(1, packing.token_slots), None


def _attend_from_first_tokens(
    attend_by_group: Callable[..., Tensor], module: nn.Module, query: Tensor, context: Tensor, packing: PackedBatch
) -> Tensor:
    """Attend from one query a row, (1, heads, rows, head size), to all tokens' states, (1, tokens, hidden size)."""
    _, heads, rows, head_size = query.shape
    sizes = [group.rows for group in packing.groups]
    names = ARCHITECTURES[vars(module)["config"].model_type].key_and_value
    layers: list[nn.Linear] = [getattr(module, name) for name in names or ()]
    # An adapted or quantized layer must be called.
    if not all(type(layer) is nn.Linear and type(layer.weight) is nn.Parameter for layer in layers):
        keys, values = (_by_group(layer(context).unflatten(2, (heads, head_size)), packing) for layer in layers)
        return attend_by_group(query.transpose(0, 2).split(sizes), keys, values)

    # q · (K x) = (Kᵀ q) · x, and Σ p (V x) = V (Σ p x), so no token needs a key or value. A 1 after x takes the bias.
    key_weight, value_weight = (
        torch.cat([layer.weight, layer.bias[:, None]], 1).view(heads, head_size, -1) for layer in layers
    )
    states = _by_group(F.pad(context, (0, 1), value=1.0).unsqueeze(2), packing)
    queries = (query[0] @ key_weight).transpose(0, 1).unsqueeze(1)  # each head is a query of one shared head
    means = attend_by_group(queries.split(sizes), states, states).view(rows, heads, -1)
    return (means.transpose(0, 1) @ value_weight.mT).transpose(0, 1).unsqueeze(0)


def _by_group(packed: Tensor, packing: PackedBatch) -> list[Tensor]:
    """Split packed states (1, tokens, heads, head size) into each group's (rows, heads, width, head size)."""
    if packing.slot_tokens is not None:
        packed = _PadForAttention.apply(packed, packing.slot_tokens, packing.token_slots)
    parts = packed.split(packing.slot_counts, dim=1) if len(packing.groups) > 1 else [packed]
    return [
        part.view(group.rows, group.width, *part.shape[2:]).transpose(1, 2)
        for group, part in zip(packing.groups, parts)
    ]


class _PadForAttention(torch.autograd.Function):
    """Spreads packed states (1, tokens, ...) over the groups' slots, with one kernel in each direction.

    A slot of padding gets a copy of some token. No real token attends to it and its own output is dropped, so its
    gradient is 0, and the backward pass can select the other slots' instead of adding all of them up.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, packed: Tensor, slot_tokens: Tensor, token_slots: Tensor) -> Tensor:
        ctx.save_for_backward(token_slots)
        return packed.index_select(1, slot_tokens)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None, None]:
        (token_slots,) = ctx.saved_tensors  # type: ignore[attr-defined]
        return gradient.index_select(1, token_slots), None, None


def grouping_rows(encoder: nn.Module) -> AbstractContextManager:
    """Return a context in which the encoder runs once for each group whenever `current_plan` has a packing."""
    return replaced(encoder, forward=partial(_forward_by_groups, encoder.forward))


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
    parts = packing.pack(hidden_states).split(packing.slot_counts, dim=1)
    outputs = []
    for group, part, token_rows in zip(packing.groups, parts, packing.rows.split(packing.slot_counts)):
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


for _name in STOCK_ATTENTIONS:
    AttentionMaskInterface.register(PREFIX + _name, partial(_make_mask, _name))
    AttentionInterface.register(PREFIX + _name, partial(_attend, _name))
