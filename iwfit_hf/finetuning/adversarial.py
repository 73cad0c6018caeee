"""Adversarial training on the input embeddings (Miyato et al. 2017)."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers.trainer_utils import unwrap_peft_model

from ..step.tasks import LossInputs, RowScores
from ..utils.messages import InputError
from ..utils.workarounds import sparse_embedding_gradients
from . import Technique

_REMEDY = "so its rows cannot be perturbed. Set adversarial=0."


def _find_embeddings(model: nn.Module) -> list[nn.Module]:
    """Return the input embedding and the modules that share its weight, such as an encoder's and a decoder's."""
    try:
        input_embedding = unwrap_peft_model(model).get_input_embeddings()
    except (AttributeError, NotImplementedError):
        input_embedding = None
    if not isinstance(input_embedding, nn.Module):
        raise InputError(f"{type(model).__name__} has no get_input_embeddings(), {_REMEDY}")
    weight = getattr(input_embedding, "weight", None)
    tied = [module for module in model.modules() if isinstance(module, nn.Embedding) and module.weight is weight]
    return list({input_embedding, *tied})


def _is_time_major(looked_up: object, input_ids: object) -> bool:
    """Whether the model has transposed its batch, as XLNet does."""
    if not isinstance(looked_up, Tensor) or not isinstance(input_ids, Tensor):
        return False
    sequences = input_ids.to(looked_up).flatten(0, -2)
    return torch.equal(looked_up, sequences.T) and not torch.equal(looked_up, sequences)


def _norm_by_row(vectors: Tensor, token_rows: Tensor, num_rows: int) -> Tensor:
    """Compute the norm of all of each row's vectors together. `token_rows` gives each vector's row."""
    squares = vectors.square().sum(-1).flatten()
    return squares.new_zeros(num_rows).index_add(0, token_rows.flatten(), squares).sqrt()


class AdversarialPass(Technique):
    """Runs each micro-batch a second time, with its embeddings perturbed in the direction that raises the loss.

    The first pass adds a tensor of zeros to the embeddings, and its gradient is that direction. This works for a
    frozen embedding too. A row's weight and fp16's loss scale only change the gradient's length, so a row's
    perturbation depends on that row alone.

    Args:
        model: A model with `get_input_embeddings`.
        radius: The norm of a row's perturbation, as a fraction of the norm of its embeddings.
        easing: Each row's radius is multiplied by exp(-easing × loss).
    """

    extra_passes = 1

    def __init__(self, model: nn.Module, radius: float, easing: float) -> None:
        self.embeddings = _find_embeddings(model)
        self.radius = radius
        self.easing = easing
        self.is_time_major: bool | None = None  # known from the first forward pass on

    @contextmanager
    def around_pass(self, pass_index: int, inputs: Mapping[str, Tensor]) -> Iterator[None]:
        is_clean_pass = pass_index == 0
        embedded: Tensor | None = None

        def add_perturbation(module: nn.Module, args: tuple, vectors: object) -> Tensor | None:
            """Perturb only the first lookup of the pass, and not a later one such as a decoder's."""
            nonlocal embedded
            if embedded is not None or not torch.is_grad_enabled() or not isinstance(vectors, Tensor):
                return None
            if self.is_time_major is None:
                self.is_time_major = _is_time_major(args[0] if args else None, inputs.get("input_ids"))
            if is_clean_pass:
                embedded = vectors.detach().clone()  # the model may change them in place
                self.perturbation = torch.zeros_like(vectors, requires_grad=True)
            else:
                embedded = vectors
            return vectors + self.perturbation

        with ExitStack() as stack:
            if not is_clean_pass:
                stack.enter_context(sparse_embedding_gradients(self.embeddings))
            for embedding in self.embeddings:
                stack.enter_context(embedding.register_forward_hook(add_perturbation))
            yield

        if embedded is None or (is_clean_pass and self.perturbation.grad is None):
            raise InputError(f"The model's loss does not depend on what its input embedding returns, {_REMEDY}")
        if is_clean_pass:
            assert self.perturbation.grad is not None
            vectors = self._transpose_if_time_major(embedded)
            gradient = self._transpose_if_time_major(self.perturbation.grad)
            perturbation = self._compute_perturbation(vectors, gradient, inputs.get("attention_mask"))
            self.perturbation = self._transpose_if_time_major(perturbation)

    def _transpose_if_time_major(self, vectors: Tensor) -> Tensor:
        return vectors.transpose(0, 1) if self.is_time_major else vectors

    def on_scored(self, inputs: LossInputs, scores: RowScores) -> None:
        """Keep each row's radius and each token's row for `_compute_perturbation`."""
        self.num_rows = inputs.num_rows
        self.token_rows = None if inputs.is_unpadded else inputs.token_rows
        losses = scores.unsmoothed.detach().nan_to_num().clamp(min=0)
        self.radii = self.radius * (-self.easing * losses).exp()

    def _token_row_indices(self, vectors: Tensor) -> Tensor:
        """Return the index of the row that each of these vectors belongs to."""
        shape = vectors.shape[:-1]
        if vectors.ndim >= 3 and self.token_rows is None and len(vectors) % self.num_rows == 0:
            rows = torch.arange(self.num_rows, device=vectors.device)
            return rows.repeat_interleave(shape.numel() // self.num_rows).view(shape)
        if vectors.ndim >= 3 and self.token_rows is not None and len(self.token_rows) == shape.numel():
            return self.token_rows.to(vectors.device).view(shape)
        raise InputError(f"The model embeds {self.num_rows} rows in the shape {tuple(vectors.shape)}, {_REMEDY}")

    def _compute_perturbation(self, vectors: Tensor, gradient: Tensor, mask: object) -> Tensor:
        """Scale each row's gradient to its radius times the norm of its vectors. Padding is left out of both."""
        rows = self._token_row_indices(vectors)
        gradient = gradient.nan_to_num(0, 0, 0).float()
        if not isinstance(mask, Tensor):
            is_real = torch.ones_like(rows, dtype=torch.bool)
        elif mask.numel() == rows.numel():
            is_real = mask.to(rows.device).reshape(rows.shape) != 0
        else:  # the model has added padding of its own, or the mask is one between positions
            is_real = gradient.any(-1)
        gradient = gradient * is_real[..., None]

        # A well-fitted row's gradient is too small to square, so its largest entry is scaled to 1 first.
        largest = gradient.new_zeros(self.num_rows)
        largest = largest.scatter_reduce(0, rows.flatten(), gradient.abs().amax(-1).flatten(), "amax")
        direction = gradient / largest.where(largest > 0, 1)[rows][..., None]
        vector_norms = _norm_by_row(vectors.float() * is_real[..., None], rows, self.num_rows)
        direction_norms = _norm_by_row(direction, rows, self.num_rows).clamp(min=1)  # below 1 only if all is 0
        factors = self.radii.to(vector_norms) * vector_norms / direction_norms
        return (direction * factors[rows][..., None]).to(vectors.dtype)
