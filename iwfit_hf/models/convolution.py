"""Convolution over words, then each filter's maximum over the text.

A window starts at each real token and reads zeros past the end of the text. An empty text has one window of zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from .base import embed_padded, is_hooked


class _BestWindow(torch.autograd.Function):
    """Each filter's best score in each row. Only the winning windows have a gradient, so only they are visited."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, weight: Tensor, windows: Tensor, lengths: Tensor) -> Tensor:
        filters, _, width = weight.shape
        taps = weight.permute(2, 0, 1).reshape(width * filters, -1)
        # Score each distinct word once at each place in the kernel; a window is then a sum of table rows.
        table = (vectors @ taps.t()).view(-1, filters)
        scores = F.embedding_bag(windows * width + torch.arange(width), table, mode="sum")
        # Channels-last pooling is vectorised over the filters, and `max(dim=0)` is not.
        rows = scores[None, :, None].permute(0, 3, 1, 2).split(lengths.tolist(), dim=2)
        best, where = (torch.cat(part).flatten(1) for part in zip(*map(_pool_whole_row, rows)))
        ctx.save_for_backward(vectors, taps, windows, where + (lengths.cumsum(0) - lengths)[:, None])
        return best

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        vectors, taps, windows, winners = ctx.saved_tensors
        rows, width = len(grad), windows.shape[1]
        words = windows[winners].permute(2, 1, 0).reshape(-1, rows)  # for each tap, the word it met in each row
        shares = grad.t().repeat(width, 1)
        grad_vectors = grad_weight = None
        if ctx.needs_input_grad[0]:
            by_word = words.flatten().argsort(stable=True)
            counts = torch.bincount(words.flatten(), minlength=len(vectors))
            grad_vectors = F.embedding_bag(
                by_word // rows,
                taps,
                counts.cumsum(0) - counts,
                mode="sum",
                per_sample_weights=shares.flatten()[by_word],
            )
        if ctx.needs_input_grad[1]:
            grad_taps = F.embedding_bag(words, vectors, mode="sum", per_sample_weights=shares)
            grad_weight = grad_taps.view(width, -1, vectors.shape[1]).permute(1, 2, 0)
        return grad_vectors, grad_weight, None, None


def _pool_whole_row(row: Tensor) -> tuple[Tensor, Tensor]:
    return F.max_pool2d_with_indices(row, (row.shape[2], 1))


def best_windows(embedding: nn.Module, convs: Sequence[Any], input_ids: Tensor, mask: Tensor) -> Tensor:
    """The CPU path: the rows are joined without padding."""
    if is_hooked(embedding):
        words = embed_padded(embedding, input_ids)[mask]
        index = torch.arange(len(words))
    else:
        distinct, index = input_ids[mask].unique(return_inverse=True)
        words = embedding(distinct[None])[0]
    vectors = F.pad(words, (0, 0, 0, 1))  # the extra row of zeros is what lies past the end
    widest = max(conv.kernel_size[0] for conv in convs)
    counts = mask.sum(1)
    lengths = counts.clamp(min=1)

    def spread(sizes: Tensor) -> Tensor:
        """Positions in a stream that leaves `widest` places after each row."""
        shifts = (counts - sizes + widest).cumsum(0) - (counts - sizes + widest)
        return torch.arange(int(sizes.sum())) + shifts.repeat_interleave(sizes)

    stream = torch.full((len(index) + widest * len(counts),), len(words)).index_copy_(0, spread(counts), index)
    windows = stream.unfold(0, widest, 1)[spread(lengths)]
    with torch.autocast("cpu", enabled=False):
        best = [
            _BestWindow.apply(vectors.to(conv.weight.dtype), conv.weight, windows[:, : conv.kernel_size[0]], lengths)
            + conv.bias
            for conv in convs
        ]
    return torch.cat(best, dim=1)


def all_windows(embedding: nn.Module, convs: Sequence[Any], input_ids: Tensor, mask: Tensor) -> Tensor:
    """The accelerator path: a dense convolution over the padded batch."""
    mask, text_first = mask.to(input_ids.device).byte().sort(dim=1, descending=True, stable=True)
    vectors = embed_padded(embedding, input_ids)
    vectors = (vectors.gather(1, text_first[..., None].expand_as(vectors)) * mask[..., None]).transpose(1, 2)
    vectors = F.pad(vectors, (0, 1))  # a batch of empty texts has no column
    places = torch.arange(vectors.shape[2], device=vectors.device)
    outside = places >= mask.sum(1).clamp(min=1)[:, None, None]
    scores = [conv(F.pad(vectors, (0, conv.kernel_size[0] - 1))) for conv in convs]
    return torch.cat(scores, dim=1).masked_fill(outside, -torch.inf).max(dim=2).values
