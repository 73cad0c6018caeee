"""One LSTM layer over packed tokens: cuDNN on a GPU, and on a CPU a loop that spends nothing on padding."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from .packing import Packing

aten = torch.ops.aten
State = tuple[Tensor, Tensor]  # hidden and cell, each (rows, width)


class _Recurrence(torch.autograd.Function):
    """The recurrent half of an LSTM, from the gates' input terms to the hidden states.

    Autograd would multiply out the weight's gradient at every time step. Here the loops hold only what depends on
    the step before, and the rest is done for all steps at once. The tokens' terms are `terms`, or `terms[index]`.
    """

    @staticmethod
    def forward(
        ctx: Any, terms: Tensor, index: Tensor | None, weight: Tensor, h: Tensor, c: Tensor, sizes: list[int]
    ) -> Any:
        width = weight.shape[1]
        # tanh(x) = 1 - 2 sigmoid(-2x), which lets one call activate all four gates.
        scale = weight.new_tensor([1, 1, -2, 1]).repeat_interleave(width)
        gates = terms * scale if index is None else (terms * scale).index_select(0, index)
        transposed = weight.t().contiguous().mul_(scale)
        # The first state lies before the others, so that the backward pass finds every step's past in one tensor.
        hidden, cells = (first.new_empty(len(first) + len(gates), width) for first in (h, c))
        hidden[: len(h)], cells[: len(c)] = h, c
        outputs = hidden[len(h) :], cells[len(c) :]
        with torch.inference_mode():  # views and in-place calls are cheaper there
            for size, step, i, f, g, o, new_h, new_c in _steps(sizes, gates, *gates.chunk(4, dim=1), *outputs):
                if size < h.shape[0]:
                    h, c = h[:size], c[:size]
                step.addmm_(h, transposed).sigmoid_()
                c = torch.addcmul(i, i, g, value=-2, out=new_c).addcmul_(f, c)
                h = torch.tanh(c, out=new_h).mul_(o)
        ctx.sizes, ctx.terms = sizes, len(terms)
        ctx.save_for_backward(gates, index, weight, hidden, cells)
        ctx.mark_non_differentiable(outputs[1])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_hidden: Tensor, _: None) -> Any:
        gates, index, weight, hidden, cells = ctx.saved_tensors
        sizes, rows, width = ctx.sizes, ctx.sizes[0], weight.shape[1]
        shifts = torch.tensor([rows, *sizes[:-1]]).repeat_interleave(torch.tensor(sizes))
        before = torch.arange(rows, len(hidden)) - shifts  # where each token's previous state lies

        # Each gate's local derivative, in one pass each. The loop multiplies in the cell's or the output's gradient.
        grad_gates = torch.empty_like(gates)
        i, f, g, o = gates.chunk(4, dim=1)
        d_i, d_f, d_g, d_o = grad_gates.chunk(4, dim=1)
        spare = torch.rsub(g, 1, alpha=2)
        aten.sigmoid_backward(spare, i, grad_input=d_i)
        aten.tanh_backward(i, spare, grad_input=d_g)
        aten.sigmoid_backward(torch.index_select(cells, 0, before, out=spare), f, grad_input=d_f)
        aten.sigmoid_backward(torch.tanh(cells[rows:], out=spare), o, grad_input=d_o)
        through_tanh = aten.tanh_backward(o, spare, grad_input=spare)

        # Laid out as the gates are: the cell's gradient three times, then the output's.
        carried = gates.new_zeros(rows, 4, width)
        later = grad_gates[:0]
        with torch.inference_mode():
            steps = _steps(sizes, grad_hidden, grad_gates, through_tanh[:, None], f[:, None])
            for size, from_above, step, slope, keep in reversed(list(steps)):
                if size > later.shape[0]:  # some rows end at this step
                    both, (d_c, d_h_by_gate) = carried[:size].flatten(1), carried[:size].split(3, dim=1)
                    d_h = d_h_by_gate[:, 0].copy_(from_above)
                    d_h[: later.shape[0]].addmm_(later, weight)
                else:
                    torch.addmm(from_above, later, weight, out=d_h)
                d_c.addcmul_(d_h_by_gate, slope)
                later = step.mul_(both)
                d_c.mul_(keep)
        grad_terms, grad_weight = grad_gates, None
        if index is not None:
            grad_terms = gates.new_zeros(ctx.terms, 4 * width).index_add_(0, index, grad_gates)
        if ctx.needs_input_grad[2]:
            grad_weight = grad_gates.t() @ torch.index_select(hidden, 0, before, out=spare)
        return grad_terms, None, grad_weight, None, None, None


def _steps(sizes: list[int], *packed: Tensor) -> Iterator[Any]:
    """For each time step, its size and its part of each packed tensor."""
    return zip(sizes, *(part.split_with_sizes(sizes) for part in packed))


def _call(lstm: Any, sequence: Any, state: State, weight: Tensor) -> tuple[Any, Tensor]:
    """Run torch's own LSTM, with `weight` as its recurrent weight."""
    replaced = {} if weight is lstm.weight_hh_l0 else {"weight_hh_l0": weight}
    output, (_, cell) = torch.func.functional_call(lstm, replaced, (sequence, (state[0][None], state[1][None])))
    return output, cell[0]


def _stepwise(
    lstm: Any, inputs: Tensor, index: Tensor | None, packing: Packing, state: State, weight: Tensor
) -> tuple[Tensor, Tensor]:
    sizes = packing.step_sizes
    if (
        index is None
        and sizes[0] == sizes[-1]
        and inputs.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    ):
        # With no padding to skip, as in a language model's lanes, oneDNN's own kernel is faster.
        output, cell = _call(lstm, inputs.view(len(sizes), sizes[0], -1).transpose(0, 1), state, weight)
        return output.transpose(0, 1).flatten(0, 1), cell
    gates = F.linear(inputs, lstm.weight_ih_l0, lstm.bias_ih_l0 + lstm.bias_hh_l0).to(weight.dtype)
    with torch.autocast(gates.device.type, enabled=False):
        hidden, cells = _Recurrence.apply(gates, index, weight, *state, sizes)
    return hidden, cells[packing.ends]


def _packed(
    lstm: Any, inputs: Tensor, index: Tensor | None, packing: Packing, state: State, weight: Tensor
) -> tuple[Tensor, Tensor]:
    sequence = PackedSequence(inputs if index is None else inputs[index], torch.tensor(packing.step_sizes))
    output, cell = _call(lstm, sequence, state, weight)
    return output.data.to(weight.dtype), cell


def run_lstm(
    lstm: Any,
    inputs: Tensor,
    packing: Packing,
    *,
    index: Tensor | None = None,
    state: State | None = None,
    weight_dropout: float = 0.0,
) -> tuple[Tensor, State]:
    """Return a one-layer LSTM's packed outputs, and the detached state after each row's last token.

    The packed tokens are `inputs`, or `inputs[index]`: a word that recurs is then projected only once.
    """
    weight: Any = lstm.weight_hh_l0
    if weight_dropout > 0 and lstm.training:
        weight = F.dropout(weight, weight_dropout)
    blank = weight.new_zeros(len(packing.lengths), lstm.hidden_size)
    h, c = (blank, blank) if state is None else (part.detach().to(weight.dtype) for part in state)
    if not packing.step_sizes:
        # Zero gradients, rather than none, keep DDP and the optimizer in step on a batch of empty texts.
        return blank[:0] + inputs.sum() + sum(parameter.sum() for parameter in lstm.parameters()), (h, c)
    run = _stepwise if inputs.device.type == "cpu" else _packed
    hidden, last_c = run(lstm, inputs, index, packing, (h[packing.running], c[packing.running]), weight)
    last_h, running = hidden.detach()[packing.ends], (packing.running,)
    return hidden, (h.index_put(running, last_h), c.index_put(running, last_c.detach().to(c)))
