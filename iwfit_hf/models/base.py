"""What the word-level models share: config checks, initialisation, and the classification loss."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils import can_return_tuple

from .packing import TokenOrder
from .plain import can_bypass

FORMAT_VERSION = 1


class WordModelConfig(PreTrainedConfig):
    """The base class of the models' configs.

    Each subclass has `auto_classes`: the entries of `auto_map` that hold for any saved model of its family.
    """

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
        """Raise `ValueError` unless the field `name` has one of the values in `choices`."""
        if getattr(self, name) not in choices:
            raise ValueError(f"{name}={getattr(self, name)!r} is unknown. Choose one of: {', '.join(choices)}.")


def neftune_alpha(embedding: nn.Module) -> float:
    """Return the strength of the NEFTune noise that `Trainer` has hooked on to this embedding, or 0."""
    return getattr(embedding, "neftune_noise_alpha", 0.0) if embedding.training else 0.0


def device_of(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> torch.device:
    """Return the device of the inputs. The mask may be kept on the host."""
    return cast(Tensor, inputs_embeds if input_ids is None else input_ids).device


def embed_padded(embedding: nn.Module, input_ids: Tensor) -> Tensor:
    """Embed every position of the batch. The result has the shape (batch, width, size)."""
    # NEFTune's hook would divide by the width of a batch of empty texts.
    if not torch.jit.is_tracing() and input_ids.shape[1] == 0:
        return embedding(F.pad(input_ids.long(), (0, 1)))[:, :0]
    return embedding(input_ids.long())


def embed_packed(
    embedding: nn.Module, input_ids: Tensor | None, inputs_embeds: Tensor | None, packing: TokenOrder
) -> Tensor:
    """Return the tokens' vectors in the order of `packing`, of shape (tokens, size). `inputs_embeds` come first."""
    if inputs_embeds is not None:
        return packing.pack(inputs_embeds)
    input_ids = cast(Tensor, input_ids)
    if can_bypass(embedding, nn.Embedding):
        return embedding(packing.pack(input_ids).long()[None])[0]
    return packing.pack(embed_padded(embedding, input_ids))


def record_state(packed: Tensor, packing: TokenOrder, hidden_states: list[Tensor] | None) -> Tensor:
    """Add a layer's output to any `hidden_states`. It is packed again from there, so that gradients reach them."""
    if hidden_states is None:
        return packed
    hidden_states.append(packing.unpack(packed))
    return packing.pack(hidden_states[-1])


class WordModel(PreTrainedModel):
    """The base class of the word-level models."""

    base_model_prefix = "model"
    skips_padding = True  # tells the trainer that the model does so itself
    _input_embed_layer = "embedding"

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Save the model with an `auto_map` of every class that can load it. Transformers would name only this one."""
        self.config.auto_map = dict(self.config.auto_classes)
        super().save_pretrained(*args, **kwargs)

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

    def read_inputs(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        inputs_embeds: Tensor | None,
        output_hidden_states: bool | None,
    ) -> tuple[Tensor, Tensor | None, list[Tensor] | None]:
        """Check the arguments of `forward`.

        Returns:
            A mask that is True for tokens and False for padding; the padded embeddings, if they were given or are to
            be returned; and a list that starts with those, if hidden states are to be returned.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if attention_mask is not None:
            mask = attention_mask.bool()
        elif input_ids is not None:
            mask = input_ids != (-1 if self.config.pad_token_id is None else self.config.pad_token_id)
        else:
            mask = torch.ones_like(cast(Tensor, inputs_embeds)[..., 0], dtype=torch.bool)
        if not output_hidden_states:
            return mask, inputs_embeds, None
        if inputs_embeds is None:
            inputs_embeds = embed_padded(self.get_input_embeddings(), cast(Tensor, input_ids))
        return mask, inputs_embeds, [inputs_embeds]

    def classifier_output(
        self, logits: Tensor, labels: Tensor | None, hidden_states: tuple[Tensor, ...] | None
    ) -> SequenceClassifierOutput:
        """Return the logits with the loss of `config.problem_type`, which is inferred as in transformers if unset."""
        if labels is None:
            return SequenceClassifierOutput(logits=logits, hidden_states=hidden_states)
        if self.config.problem_type is None:
            if self.config.num_labels == 1:
                self.config.problem_type = "regression"
            elif labels.is_floating_point():
                self.config.problem_type = "multi_label_classification"
            else:
                self.config.problem_type = "single_label_classification"
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.config.problem_type == "single_label_classification":
            loss = F.cross_entropy(scores, labels.view(-1))
        elif self.config.problem_type == "regression":
            loss = F.mse_loss(scores, labels.to(scores.dtype).view_as(scores))
        else:
            loss = F.binary_cross_entropy_with_logits(scores, labels.to(scores.dtype).view_as(scores))
        return SequenceClassifierOutput(loss=loss, logits=logits, hidden_states=hidden_states)


class PooledClassifier(WordModel):
    """The base class of the classifiers that put a `classifier` on the `pooler_output` of their `model`."""

    _auto_class = "AutoModelForSequenceClassification"
    accepts_loss_kwargs = False

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: object,
    ) -> SequenceClassifierOutput:
        """Return the logits, and the loss if there are `labels`. The other arguments are those of the encoder."""
        encoded = self.model(
            input_ids,
            attention_mask,
            pooled_only=True,
            inputs_embeds=inputs_embeds,
            output_hidden_states=output_hidden_states,
            return_dict=True,
        )
        return self.classifier_output(self.classifier(encoded.pooler_output), labels, encoded.hidden_states)


class ReluHead(nn.Module):
    """The IW-Fit paper's classifier: one ReLU layer, with dropout on either side."""

    def __init__(self, width: int, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.dropout)
        self.dense = nn.Linear(width, config.classifier_size)
        self.out_proj = nn.Linear(config.classifier_size, config.num_labels)

    def forward(self, features: Tensor) -> Tensor:
        return self.out_proj(self.dropout(self.dense(self.dropout(features)).relu()))
