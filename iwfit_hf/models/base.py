"""What the word-level models share: config checks, initialisation, and the classification loss."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import SequenceClassifierOutput

from .packing import Packing

FORMAT_VERSION = 1


class WordModelConfig(PreTrainedConfig):
    vocab_size: int = 30_000
    pad_token_id: int | None = 0
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This model folder has format version {self.format_version}, and this code reads up to "
                f"{FORMAT_VERSION}. Upgrade iwfit_hf."
            )

    def require_one_of(self, name: str, choices: tuple[str, ...]) -> None:
        if getattr(self, name) not in choices:
            raise ValueError(f"{name}={getattr(self, name)!r} is unknown. Choose one of: {', '.join(choices)}.")


def neftune_alpha(embedding: nn.Module) -> float:
    """The strength of the noise that `Trainer` has hooked on to this embedding, or 0."""
    return getattr(embedding, "neftune_noise_alpha", 0.0) if embedding.training else 0.0


def is_hooked(embedding: nn.Module) -> bool:
    """Whether NEFTune or an adversarial pass moves each of the embedding's outputs by itself.

    Both go by the shape of the output, so it must be that of the padded batch, not of its tokens or distinct words.
    """
    return bool(neftune_alpha(embedding) or getattr(embedding, "perturbed", False))


def embed_padded(embedding: nn.Module, input_ids: Tensor) -> Tensor:
    """One vector for each position."""
    if input_ids.shape[1] == 0:  # a batch of empty texts: NEFTune's hook would divide by its width
        return embedding(F.pad(input_ids.long(), (0, 1)))[:, :0]
    return embedding(input_ids.long())


def embed_packed(embedding: nn.Module, input_ids: Tensor, packing: Packing) -> Tensor:
    """One vector for each packed token."""
    if is_hooked(embedding):
        return packing.pack(embed_padded(embedding, input_ids))
    return embedding(packing.pack(input_ids).long()[None])[0]


class WordModel(PreTrainedModel):
    base_model_prefix = "model"
    skips_padding = True  # tells the trainer that cutting a batch into shorter pieces would save nothing
    _input_embed_layer = "embedding"

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            init.uniform_(module.weight, -0.1, 0.1)
        elif isinstance(module, nn.LSTM):
            for parameter in module.parameters():
                init.uniform_(parameter, -(module.hidden_size**-0.5), module.hidden_size**-0.5)
        elif isinstance(module, nn.Linear | nn.Conv1d):
            bound = module.weight[0].numel() ** -0.5
            init.uniform_(module.weight, -bound, bound)
            if module.bias is not None:
                init.zeros_(module.bias)
        else:
            super()._init_weights(module)

    def classified(self, logits: Tensor, labels: Tensor | None) -> SequenceClassifierOutput:
        """Attach the loss that `config.problem_type` names, inferring it as transformers' own classifiers do."""
        if labels is None:
            return SequenceClassifierOutput(logits=logits)
        if self.config.problem_type is None:
            kind = "multi_label" if labels.is_floating_point() else "single_label"
            self.config.problem_type = "regression" if self.config.num_labels == 1 else f"{kind}_classification"
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.config.problem_type == "single_label_classification":
            loss = F.cross_entropy(scores, labels.view(-1))
        else:
            criterion = F.mse_loss if self.config.problem_type == "regression" else F.binary_cross_entropy_with_logits
            loss = criterion(scores, labels.to(scores.dtype).view_as(scores))
        return SequenceClassifierOutput(loss=loss, logits=logits)


class ReluHead(nn.Module):
    """The IW-Fit paper's classifier: one ReLU layer, with dropout on either side."""

    def __init__(self, width: int, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.dropout)
        self.dense = nn.Linear(width, config.classifier_size)
        self.out_proj = nn.Linear(config.classifier_size, config.num_labels)

    def forward(self, features: Tensor) -> Tensor:
        return self.out_proj(self.dropout(self.dense(self.dropout(features)).relu()))
