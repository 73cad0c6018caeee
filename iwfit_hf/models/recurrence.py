"""One LSTM layer over packed tokens: cuDNN on a GPU, and on a CPU a loop that spends nothing on padding."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from .packing import Packing

State = tuple[Tensor, Tensor]  # hidden and cell, each (rows, width)


class _Recurrence(torch.autograd.Function):
    """The recurrent half of an LSTM, from the gates' input terms to the hidden states.

    Autograd would multiply out the weight's gradient at every time step. Here the loops hold only what depends on
    the step before, and the rest is done for all steps at once.
    """

    @staticmethod
    def forward(ctx: Any, gates: Tensor, weight: Tensor, h: Tensor, c: Tensor, sizes: list[int]) -> Any:
        ctx.mark_dirty(gates)
        width = weight.shape[1]
        hidden, cells, squashed = (gates.new_empty(len(gates), width) for _ in range(3))
        ctx.sizes, first_h, first_c = sizes, h, c
        transposed = weight.t().contiguous()
        # tanh(x) = 2 sigmoid(2x) - 1, which lets one call activate all four gates.
        transposed[:, 2 * width : 3 * width] *= 2
        entry, forget, candidate, out = gates.chunk(4, dim=1)
        candidate *= 2
        parts = (gates, entry, forget, candidate, out, hidden, cells, squashed)
        for size, all_gates, i, f, g, o, new_h, new_c, tanh_c in zip(sizes, *(part.split(sizes) for part in parts)):
            if size < h.shape[0]:
                h, c = h[:size], c[:size]
            all_gates.addmm_(h, transposed).sigmoid_()
            c = torch.mul(f, c, out=new_c).addcmul_(i, g, value=2).sub_(i)
            h = torch.mul(o, torch.tanh(c, out=tanh_c), out=new_h)
        ctx.save_for_backward(gates, weight, first_h, first_c, hidden, cells, squashed)
        ctx.mark_non_differentiable(cells)
        ctx.set_materialize_grads(False)
        return hidden, cells, gates

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_hidden: Tensor, *_: None) -> Any:
        gates, weight, first_h, first_c, hidden, cells, squashed = ctx.saved_tensors
        sizes, width = ctx.sizes, weight.shape[1]

        def previous(first: Tensor, states: Tensor) -> Tensor:
            return torch.cat([first, *(state[:size] for state, size in zip(states.split(sizes), sizes[1:]))])

        # Each gate's local derivative. The loop multiplies in the gradient of the cell, or of the output.
        i, f, g, o = gates.chunk(4, dim=1)
        grad_gates = torch.addcmul(gates, gates, gates, value=-1)
        d_i, d_f, d_g, d_o = grad_gates.chunk(4, dim=1)
        d_i *= g.mul(2).sub_(1)
        d_f *= previous(first_c, cells)
        d_g.mul_(i).mul_(4)
        d_o *= squashed
        through_tanh = torch.addcmul(o, hidden, squashed, value=-1)

        cell_gates = grad_gates.view(-1, 4, width)[:, :3]
        parts = (
            grad_hidden.clone(memory_format=torch.contiguous_format),
            grad_gates,
            cell_gates,
            d_o,
            through_tanh,
            f,
        )
        carried = torch.zeros_like(first_c)
        later = grad_gates[:0]
        for size, d_h, step, cell_step, out_step, slope, keep in reversed(
            list(zip(sizes, *(part.split(sizes) for part in parts)))
        ):
            if size == later.shape[0]:
                d_h.addmm_(later, weight)
            else:
                d_h[: later.shape[0]].addmm_(later, weight)
                d_c = carried[:size]
                d_c_by_gate = d_c[:, None]
            d_c.addcmul_(d_h, slope)
            cell_step.mul_(d_c_by_gate)
            out_step.mul_(d_h)
            d_c.mul_(keep)
            later = step
        grad_weight = grad_gates.t() @ previous(first_h, hidden) if ctx.needs_input_grad[1] else None
        return grad_gates, grad_weight, None, None, None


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
    if index is not None:
        gates = gates.index_select(0, index)
    with torch.autocast(gates.device.type, enabled=False):
        hidden, cells, _ = _Recurrence.apply(gates, weight, *state, sizes)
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
    last_h = hidden.detach()[packing.ends]
    return hidden, (h.index_copy(0, packing.running, last_h), c.index_copy(0, packing.running, last_c.detach().to(c)))
