"""Convolution over words, then each filter's maximum over the text.

A window starts at each real token and reads zeros past the end of the text. An empty text has one window of zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from .packing import PaddedRows


class _ConvMaxPool(torch.autograd.Function):
    """A convolution without bias, then each filter's maximum in each row.

    Only the window that gives a maximum has a gradient, so the backward pass visits no other.

    Args:
        vectors: (words, embedding size): the word vectors.
        weight: (filters, embedding size, kernel size): the weight of a `Conv1d`.
        windows: (windows, kernel size): the words of each window as indices into `vectors`, row after row.
        lengths: (rows,): each row's number of windows.
    """

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, weight: Tensor, windows: Tensor, lengths: Tensor) -> Tensor:
        num_filters, _, kernel_size = weight.shape
        # A tap is one filter's weights at one offset in the kernel.
        taps = weight.permute(2, 0, 1).reshape(kernel_size * num_filters, -1)
        # Score each distinct word once at each offset. A window's scores are then a sum of rows of that table.
        table = (vectors @ taps.t()).view(-1, num_filters)
        scores = F.embedding_bag(windows * kernel_size + torch.arange(kernel_size), table, mode="sum")
        # Channels-last pooling is vectorised over the filters, and `max(dim=0)` is not.
        rows = scores[None, :, None].permute(0, 3, 1, 2).split(lengths.tolist(), dim=2)
        pooled = [F.max_pool2d_with_indices(row, (row.shape[2], 1)) for row in rows]
        maxima = torch.cat([values for values, _ in pooled]).flatten(1)
        argmax_in_row = torch.cat([indices for _, indices in pooled]).flatten(1)
        row_starts = lengths.cumsum(0) - lengths
        ctx.save_for_backward(vectors, taps, windows, argmax_in_row + row_starts[:, None])
        return maxima

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_maxima: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        vectors, taps, windows, argmax = ctx.saved_tensors
        num_rows = len(grad_maxima)
        kernel_size = windows.shape[1]
        # Both are (taps, rows): the word under each tap in each row's best window, and that window's gradient.
        words = windows[argmax].permute(2, 1, 0).reshape(-1, num_rows)
        grad_scores = grad_maxima.t().repeat(kernel_size, 1)
        grad_vectors = None
        grad_weight = None
        if ctx.needs_input_grad[0]:
            by_word = words.flatten().argsort(stable=True)
            counts = torch.bincount(words.flatten(), minlength=len(vectors))
            grad_vectors = F.embedding_bag(
                by_word // num_rows,
                taps,
                counts.cumsum(0) - counts,
                mode="sum",
                per_sample_weights=grad_scores.flatten()[by_word],
            )
        if ctx.needs_input_grad[1]:
            grad_taps = F.embedding_bag(words, vectors, mode="sum", per_sample_weights=grad_scores)
            grad_weight = grad_taps.view(kernel_size, -1, vectors.shape[1]).permute(1, 2, 0)
        return grad_vectors, grad_weight, None, None


def packed_conv_max_pool(
    words: Tensor, word_indices: Tensor, convs: Sequence[Any], max_kernel_size: int, mask: Tensor
) -> Tensor:
    """Return each filter's maximum in each row, without computing padding. This is the fast path for a CPU.

    `word_indices` has, for each token that `mask` marks, the index of its vector in `words`.
    """
    vectors = F.pad(words, (0, 0, 0, 1))
    zero_vector_index = len(words)
    num_tokens = mask.sum(1)
    num_windows = num_tokens.clamp(min=1)

    # All rows are joined in one sequence, each followed by `max_kernel_size` zero vectors.
    def first_positions(counts: Tensor) -> Tensor:
        """Return the first `counts[row]` positions of each row in that sequence."""
        gaps = num_tokens - counts + max_kernel_size
        return torch.arange(int(counts.sum())) + (gaps.cumsum(0) - gaps).repeat_interleave(counts)

    sequence = torch.full((len(word_indices) + max_kernel_size * len(num_tokens),), zero_vector_index)
    sequence.index_copy_(0, first_positions(num_tokens), word_indices)
    windows = sequence.unfold(0, max_kernel_size, 1)[first_positions(num_windows)]
    features = []
    with torch.autocast("cpu", enabled=False):
        for conv in convs:
            conv_windows = windows[:, : conv.kernel_size[0]]
            maxima = _ConvMaxPool.apply(vectors.to(conv.weight.dtype), conv.weight, conv_windows, num_windows)
            features.append(maxima + conv.bias)
    return torch.cat(features, dim=1)


def padded_conv_max_pool(
    inputs_embeds: Tensor, convs: Sequence[nn.Module], max_kernel_size: int, mask: Tensor
) -> Tensor:
    """Return each filter's maximum in each row, by calling the modules on the padded batch. Accelerators use this."""
    order = PaddedRows(mask.to(inputs_embeds.device))
    vectors = order.by_row(order.pack(inputs_embeds)).transpose(1, 2)
    vectors = F.pad(vectors, (0, max_kernel_size))  # so that a batch of empty texts has a window too
    starts = torch.arange(order.width + 1, device=vectors.device)
    is_past_end = starts >= order.lengths.clamp(min=1)[:, None, None]
    scores = [conv(vectors)[..., : order.width + 1] for conv in convs]
    return torch.cat(scores, dim=1).masked_fill(is_past_end, -torch.inf).max(dim=2).values
