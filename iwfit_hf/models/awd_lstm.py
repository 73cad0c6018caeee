"""The AWD-LSTM encoder and language model (Merity, Keskar and Socher 2018), as ULMFiT uses them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GenerationMixin
from transformers.utils import ModelOutput

from .base import WordModel, WordModelConfig, embed_packed
from .packing import Packing, real_tokens
from .recurrence import State, run_lstm


class AWDLSTMConfig(WordModelConfig):
    """The defaults are the ULMFiT paper's. `docs/models.md` explains each field."""

    model_type = "iwfit_awd_lstm"
    keys_to_ignore_at_inference = ["lstm_state", "aux_loss"]

    embedding_size: int = 400
    hidden_size: int = 1150
    num_hidden_layers: int = 3
    output_dropout: float = 0.4
    hidden_dropout: float = 0.3
    input_dropout: float = 0.4
    embedding_dropout: float = 0.05
    weight_dropout: float = 0.5
    dropout_multiplier: float = 1.0
    activation_penalty: float = 2.0
    temporal_penalty: float = 1.0
    classifier_size: int = 50
    classifier_dropout: float = 0.1
    chunk_length: int = 1400
    direction: str = "forward"
    tie_word_embeddings: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.require_one_of("direction", ("forward", "backward", "both"))

    def rate(self, place: str) -> float:
        """The dropout rate at one of the five places, after the multiplier."""
        return getattr(self, f"{place}_dropout") * self.dropout_multiplier


@dataclass
class AWDLSTMOutput(ModelOutput):
    last_hidden_state: Tensor | None = None
    lstm_state: tuple[State, ...] | None = None


@dataclass
class AWDLSTMCausalLMOutput(ModelOutput):
    """`loss` includes `aux_loss`, the two activation penalties, which exist in training only."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    lstm_state: tuple[State, ...] | None = None
    aux_loss: Tensor | None = None


class AWDLSTMModel(WordModel):
    """Stacked LSTM layers, the last as wide as the embedding.

    `lstm_state` is a (hidden, cell) pair for each layer. Pass an output's state in to read on from where it ended;
    gradients stop there.
    """

    config_class = AWDLSTMConfig
    _auto_class = "AutoModel"

    def __init__(self, config: AWDLSTMConfig) -> None:
        super().__init__(config)
        widths = [config.embedding_size, *[config.hidden_size] * (config.num_hidden_layers - 1), config.embedding_size]
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        self.layers = nn.ModuleList(nn.LSTM(a, b, batch_first=True) for a, b in zip(widths, widths[1:]))  # noqa: RUF007
        self.post_init()

    def _drop_shared(self, packed: Tensor, owners: Tensor, count: int, width: int, place: str) -> Tensor:
        """Dropout with one mask for each owner: a row, so that it holds across time, or a word."""
        rate = self.config.rate(place)
        if not self.training or rate == 0:
            return packed
        return packed * F.dropout(packed.new_ones(count, width), rate).index_select(0, owners)

    def drop_across_time(self, packed: Tensor, packing: Packing, place: str) -> Tensor:
        return self._drop_shared(packed, packing.rows, len(packing.lengths), packed.shape[1], place)

    @torch.compiler.disable  # the shapes depend on the data, and the loop over time would be unrolled
    def encode(
        self, input_ids: Tensor, packing: Packing, lstm_state: tuple[State, ...] | None, noise_alpha: float = 0.0
    ) -> tuple[Tensor, tuple[State, ...]]:
        """Return the last layer's packed outputs, and the state to carry on with.

        `noise_alpha` adds NEFTune's noise, for an embedding that `Trainer`'s hook does not reach.
        """
        hidden = embed_packed(self.embedding, input_ids, packing)
        if noise_alpha and len(hidden):
            bound = noise_alpha * (packing.width * hidden.shape[1]) ** -0.5
            hidden = hidden + torch.empty_like(hidden).uniform_(-bound, bound)
        hidden = self._drop_shared(hidden, packing.pack(input_ids).long(), self.config.vocab_size, 1, "embedding")
        states = []
        for depth, layer in enumerate(self.layers):
            hidden, state = run_lstm(
                layer,
                self.drop_across_time(hidden, packing, "hidden" if depth else "input"),
                packing,
                state=None if lstm_state is None else lstm_state[depth],
                weight_dropout=self.config.rate("weight"),
            )
            states.append(state)
        return hidden, tuple(states)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        lstm_state: tuple[State, ...] | None = None,
        **_: Any,
    ) -> AWDLSTMOutput:
        mask = real_tokens(input_ids, attention_mask, self.config.pad_token_id)
        packing = Packing.of(mask, reverse=self.config.direction == "backward", device=input_ids.device)
        hidden, lstm_state = self.encode(input_ids, packing, lstm_state)
        return AWDLSTMOutput(last_hidden_state=packing.unpack(hidden), lstm_state=lstm_state)


class _WithOneLabelName:
    """Makes a `forward` show `shift_labels` in its signature on a model, and not on the class.

    `Trainer` takes each of the class's arguments with "label" in its name for a target, and has no `eval_loss` unless
    a batch holds them all. It also drops each column that the model's own signature does not name.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.on_model = forward
        self.on_class = cast(Any, wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs)))
        signature = inspect.signature(forward)
        shown = [parameter for name, parameter in signature.parameters.items() if name != "shift_labels"]
        self.on_class.__signature__ = signature.replace(parameters=shown)

    def __get__(self, model: nn.Module | None, owner: type | None = None) -> Callable[..., Any]:
        return self.on_class if model is None else MethodType(self.on_model, model)


class AWDLSTMForCausalLM(WordModel, GenerationMixin):
    """Predicts the next token, with the embedding as its output layer.

    `labels` are shifted inside, as everywhere in transformers; `shift_labels` are taken as they are, so that a window
    of a longer text loses no target. A backward model takes its text already reversed.
    """

    config_class = AWDLSTMConfig
    _auto_class = "AutoModelForCausalLM"
    _tied_weights_keys = {"lm_head.weight": "model.embedding.weight"}
    _is_stateful = True
    accepts_loss_kwargs = False
    skips_padding = False  # the encoder does, but the output layer scores every position

    def __init__(self, config: AWDLSTMConfig) -> None:
        super().__init__(config)
        self.model = AWDLSTMModel(config)
        self.lm_head = nn.Linear(config.embedding_size, config.vocab_size)
        self.post_init()

    @_WithOneLabelName
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        shift_labels: Tensor | None = None,
        lstm_state: tuple[State, ...] | None = None,
        **_: Any,
    ) -> AWDLSTMCausalLMOutput:
        mask = real_tokens(input_ids, attention_mask, self.config.pad_token_id)
        packing = Packing.of(mask, device=input_ids.device)
        hidden, lstm_state = self.model.encode(input_ids, packing, lstm_state)
        dropped = self.model.drop_across_time(hidden, packing, "output")
        logits = self.lm_head(packing.unpack(dropped))
        if shift_labels is None and labels is not None:
            shift_labels = F.pad(labels[:, 1:], (0, 1), value=-100)
        loss = penalty = None
        if shift_labels is not None:
            loss = F.cross_entropy(logits.flatten(0, 1).float(), shift_labels.flatten())
            if self.training:
                pairs = (mask[:, 1:] & mask[:, :-1]).to(hidden.device)
                change = packing.unpack(hidden).diff(dim=1).float().square().mean(2)
                penalty = self.config.activation_penalty * _mean_square(dropped)
                penalty = penalty + self.config.temporal_penalty * (change * pairs).sum() / pairs.sum().clamp(min=1)
                loss = loss + penalty
        return AWDLSTMCausalLMOutput(loss=loss, logits=logits, lstm_state=lstm_state, aux_loss=penalty)

    # `generate` carries the LSTM's state itself, in place of an attention cache.

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, lstm_state: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        if kwargs.get("state") is not None:
            return {"input_ids": input_ids[:, -1:], "lstm_state": kwargs["state"]}
        return {"input_ids": input_ids, "attention_mask": attention_mask, "lstm_state": lstm_state}

    def _update_model_kwargs_for_generation(self, outputs: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # Beam search calls `_reorder_cache` for a few known names only, and "state" is one.
        return super()._update_model_kwargs_for_generation(outputs, *args, **kwargs) | {"state": outputs.lstm_state}

    def _reorder_cache(self, state: tuple[State, ...], beams: Tensor) -> tuple[State, ...]:
        return tuple((h[beams], c[beams]) for h, c in state)


def _mean_square(values: Tensor) -> Tensor:
    return values.float().square().sum() / max(values.numel(), 1)
