"""The AWD-LSTM (Merity, Keskar and Socher 2018), its language model, and ULMFiT's classifier (Howard and Ruder 2018).

They share a file so that a saved language model carries the classifier's code too.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce, wraps
from itertools import pairwise
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GenerationMixin
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils import ModelOutput, can_return_tuple

from .base import WordModel, WordModelConfig, device_of, embed_packed, neftune_alpha, record_state
from .packing import Packing, PaddedRows, TokenOrder, order_tokens
from .plain import is_capturing_graph
from .recurrence import State, run_lstm


class AWDLSTMConfig(WordModelConfig):
    """The configuration of the AWD-LSTM models. The defaults are those of ULMFiT (Howard and Ruder 2018).

    Args:
        vocab_size: The number of tokens in the vocabulary.
        pad_token_id: The token that counts as padding where there is no `attention_mask`.
        embedding_size: The width of the word vectors, and of the last LSTM layer.
        hidden_size: The width of the other LSTM layers.
        num_hidden_layers: The number of LSTM layers.
        output_dropout: The dropout rate after the last layer.
        hidden_dropout: The dropout rate between layers. A row's mask is the same at every time step.
        input_dropout: The dropout rate before the first layer. A row's mask is the same at every time step.
        embedding_dropout: The probability of dropping a whole word from the embedding.
        weight_dropout: The dropout rate on the recurrent weights (DropConnect).
        dropout_multiplier: Scales the five rates above.
        activation_penalty: In language-model training, the coefficient of the mean square of the dropped output (AR).
        temporal_penalty: Likewise, the coefficient of the mean square of the output's change between steps (TAR).
        classifier_size: The width of the classifier's hidden layer.
        classifier_dropout: The dropout rate before the classifier's output layer.
        chunk_length: The classifier reads a longer text in chunks, and only the last chunk has gradients.
        direction: `forward` or `backward`; or `both`, for a classifier that averages the two directions.
        tie_word_embeddings: Use the embedding as the language model's output layer.
        bos_token_id: The token that starts a text.
        eos_token_id: The token that ends a text, at which `generate` stops.

    Example:
        ```python
        config = AWDLSTMConfig(vocab_size=len(tokenizer), hidden_size=512, dropout_multiplier=0.5)
        ```
    """

    model_type = "iwfit_awd_lstm"
    auto_classes = {
        "AutoModel": "awd_lstm.AWDLSTMModel",
        "AutoModelForSequenceClassification": "awd_lstm.AWDLSTMForSequenceClassification",
    }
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

    def dropout_rate(self, place: str) -> float:
        """Return the field `{place}_dropout` times `dropout_multiplier`."""
        return getattr(self, f"{place}_dropout") * self.dropout_multiplier


@dataclass
class AWDLSTMOutput(ModelOutput):
    last_hidden_state: Tensor | None = None
    lstm_state: tuple[State, ...] | None = None
    hidden_states: tuple[Tensor, ...] | None = None


@dataclass
class AWDLSTMCausalLMOutput(ModelOutput):
    """`loss` includes `aux_loss`, the two activation penalties, which exist in training only."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    lstm_state: tuple[State, ...] | None = None
    aux_loss: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None


class AWDLSTMModel(WordModel):
    """The AWD-LSTM encoder (Merity, Keskar and Socher 2018), without a head: stacked LSTM layers with dropout.

    Args:
        config: The model's configuration.

    Example:
        ```python
        model = AWDLSTMModel(AWDLSTMConfig(vocab_size=len(tokenizer)))
        first = model(input_ids[:, :70])
        second = model(input_ids[:, 70:], lstm_state=first.lstm_state)  # reads on from where the first call ended
        ```
    """

    config_class = AWDLSTMConfig
    _auto_class = "AutoModel"

    def __init__(self, config: AWDLSTMConfig) -> None:
        super().__init__(config)
        widths = [config.embedding_size, *[config.hidden_size] * (config.num_hidden_layers - 1), config.embedding_size]
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        self.layers = nn.ModuleList(
            nn.LSTM(input_size, hidden_size, batch_first=True) for input_size, hidden_size in pairwise(widths)
        )
        self.post_init()

    def _shared_dropout(self, packed: Tensor, mask_indices: Tensor, mask_shape: tuple[int, int], place: str) -> Tensor:
        """Apply dropout with masks that tokens share. Each token takes the row of the masks that its index names."""
        rate = self.config.dropout_rate(place)
        if not self.training or rate == 0:
            return packed
        return packed * F.dropout(packed.new_ones(mask_shape), rate).index_select(0, mask_indices)

    def locked_dropout(self, packed: Tensor, packing: TokenOrder, place: str) -> Tensor:
        """Apply variational dropout: each row of the batch has one mask for all its time steps."""
        return self._shared_dropout(packed, packing.rows, (packing.lengths.shape[0], packed.shape[1]), place)

    @torch.compiler.disable  # the shapes depend on the data, and the loop over time would be unrolled
    def encode(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        packing: TokenOrder,
        lstm_state: tuple[State, ...] | None,
        hidden_states: list[Tensor] | None = None,
        noise_alpha: float = 0.0,
    ) -> tuple[Tensor, tuple[State, ...] | None]:
        """Return the last layer's packed outputs and the final state. The state is None while a graph is captured.

        Each layer's output is added to any `hidden_states`. `noise_alpha` adds NEFTune's noise, for an embedding that
        `Trainer`'s hook does not reach.
        """
        hidden = embed_packed(self.embedding, input_ids, inputs_embeds, packing)
        if noise_alpha and len(hidden):
            bound = noise_alpha * (packing.width * hidden.shape[1]) ** -0.5
            hidden = hidden + torch.empty_like(hidden).uniform_(-bound, bound)
        if input_ids is None:  # Without ids, each token counts as a word of its own.
            words, num_words = torch.arange(hidden.shape[0], device=hidden.device), hidden.shape[0]
        else:
            words, num_words = packing.pack(input_ids).long(), self.config.vocab_size
        hidden = self._shared_dropout(hidden, words, (num_words, 1), "embedding")
        states = []
        for depth, layer in enumerate(self.layers):
            hidden, state = run_lstm(
                layer,
                self.locked_dropout(hidden, packing, "input" if depth == 0 else "hidden"),
                packing,
                state=None if lstm_state is None else lstm_state[depth],
                weight_dropout=self.config.dropout_rate("weight"),
            )
            hidden = record_state(hidden, packing, hidden_states)
            if state is not None:
                states.append(state)
        return hidden, tuple(states) if states else None

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        lstm_state: tuple[State, ...] | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: object,
    ) -> AWDLSTMOutput:
        """Return `last_hidden_state`, which is zero at padding, and the `lstm_state` after each row's last token.

        Args:
            input_ids: Token ids, of shape (batch, length).
            attention_mask: 1 for tokens and 0 for padding. Without it, `config.pad_token_id` marks the padding.
            lstm_state: A (hidden, cell) pair for each layer, from an earlier output. Gradients stop at it.
            inputs_embeds: Word vectors in place of `input_ids`, of shape (batch, length, embedding size).
            output_hidden_states: Return the embeddings and each layer's output as `hidden_states`.
        """
        mask, inputs_embeds, states = self.read_inputs(input_ids, attention_mask, inputs_embeds, output_hidden_states)
        packing = order_tokens(mask, device_of(input_ids, inputs_embeds), reverse=self.config.direction == "backward")
        hidden, lstm_state = self.encode(input_ids, inputs_embeds, packing, lstm_state, states)
        return AWDLSTMOutput(packing.unpack(hidden), lstm_state, tuple(states) if states else None)


class _HideShiftLabelsOnClass:
    """A decorator that hides `shift_labels` from the signature of the class's `forward`, but not of an instance's.

    `Trainer` takes each argument of the class's `forward` with "label" in its name for a target, and gives no
    `eval_loss` unless a batch holds them all. But it drops each column that the instance's `forward` does not name.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.for_instance = forward
        self.for_class = cast(Any, wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs)))
        signature = inspect.signature(forward)
        parameters = [parameter for name, parameter in signature.parameters.items() if name != "shift_labels"]
        self.for_class.__signature__ = signature.replace(parameters=parameters)

    def __get__(self, model: nn.Module | None, owner: type | None = None) -> Callable[..., Any]:
        return self.for_class if model is None else MethodType(self.for_instance, model)


class AWDLSTMForCausalLM(WordModel, GenerationMixin):
    """The AWD-LSTM language model, whose output layer is tied to its embedding. It supports `generate`.

    A model with `direction="backward"` takes its text already reversed.

    Args:
        config: The model's configuration.

    Example:
        ```python
        model = AWDLSTMForCausalLM(AWDLSTMConfig(vocab_size=len(tokenizer)))
        model(input_ids, labels=input_ids).loss
        ```
    """

    config_class = AWDLSTMConfig
    _auto_class = "AutoModelForCausalLM"
    _tied_weights_keys = {"lm_head.weight": "model.embedding.weight"}
    _is_stateful = True
    accepts_loss_kwargs = False

    def __init__(self, config: AWDLSTMConfig) -> None:
        super().__init__(config)
        self.model = AWDLSTMModel(config)
        self.lm_head = nn.Linear(config.embedding_size, config.vocab_size)
        self.post_init()

    @_HideShiftLabelsOnClass
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        shift_labels: Tensor | None = None,
        lstm_state: tuple[State, ...] | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: object,
    ) -> AWDLSTMCausalLMOutput:
        """Return the logits and the `lstm_state`, and the loss if there are labels.

        In training, `loss` includes the two activation penalties, whose sum is also returned as `aux_loss`.

        Args:
            input_ids: Token ids, of shape (batch, length).
            attention_mask: 1 for tokens and 0 for padding. Without it, `config.pad_token_id` marks the padding.
            labels: Token ids that are shifted inside the model, as everywhere in transformers. -100 is ignored.
            shift_labels: Labels that are already shifted, so that a window of a longer text loses no target. They
                take precedence over `labels`.
            lstm_state: A (hidden, cell) pair for each layer, from an earlier output. Gradients stop at it.
            inputs_embeds: Word vectors in place of `input_ids`, of shape (batch, length, embedding size).
            output_hidden_states: Return the embeddings and each layer's output as `hidden_states`.
        """
        mask, inputs_embeds, states = self.read_inputs(input_ids, attention_mask, inputs_embeds, output_hidden_states)
        packing = order_tokens(mask, device_of(input_ids, inputs_embeds))
        hidden, lstm_state = self.model.encode(input_ids, inputs_embeds, packing, lstm_state, states)
        dropped = packing.unpack(self.model.locked_dropout(hidden, packing, "output"))
        logits = self.lm_head(dropped)
        if shift_labels is None and labels is not None:
            shift_labels = F.pad(labels[:, 1:], (0, 1), value=-100)
        loss = None
        penalty = None
        if shift_labels is not None:
            loss = F.cross_entropy(logits.flatten(0, 1).float(), shift_labels.flatten())
            if self.training:
                penalty = self._activation_penalties(packing.unpack(hidden), dropped, mask, packing.lengths)
                loss = loss + penalty
        return AWDLSTMCausalLMOutput(loss, logits, lstm_state, penalty, tuple(states) if states else None)

    def _activation_penalties(self, outputs: Tensor, dropped: Tensor, mask: Tensor, lengths: Tensor) -> Tensor:
        """Compute AR, of the outputs after dropout, plus TAR, of those before. Both are means over real tokens."""
        is_pair = (mask[:, 1:] & mask[:, :-1]).to(outputs.device)
        change = outputs.diff(dim=1).float().square().mean(2)
        activation = dropped.float().square().mean(2).sum() / lengths.sum().clamp(min=1)
        penalty = self.config.activation_penalty * activation
        return penalty + self.config.temporal_penalty * (change * is_pair).sum() / is_pair.sum().clamp(min=1)

    # `generate` carries the LSTM's state itself, in place of an attention cache.

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        lstm_state: tuple[State, ...] | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        options = {"output_hidden_states": kwargs.get("output_hidden_states")}
        if kwargs.get("state") is not None:
            return {"input_ids": input_ids[:, -1:], "lstm_state": kwargs["state"], **options}
        prompt = {"input_ids": input_ids} if inputs_embeds is None else {"inputs_embeds": inputs_embeds}
        return {**prompt, "attention_mask": attention_mask, "lstm_state": lstm_state, **options}

    def _update_model_kwargs_for_generation(
        self, outputs: AWDLSTMCausalLMOutput, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        # Beam search calls `_reorder_cache` for a few known names only, and "state" is one.
        return super()._update_model_kwargs_for_generation(outputs, *args, **kwargs) | {"state": outputs.lstm_state}

    def _reorder_cache(self, state: tuple[State, ...], beams: Tensor) -> tuple[State, ...]:
        return tuple((h[beams], c[beams]) for h, c in state)


class _BatchNorm(nn.BatchNorm1d):
    """Batch norm that also accepts a training batch of one row."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or len(input) > 1:
            return super().forward(input)
        # One row has no variance, so it is scaled as in evaluation.
        return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class PoolingHead(nn.Module):
    """Two blocks of batch norm, dropout and a linear layer."""

    def __init__(self, config: AWDLSTMConfig) -> None:
        super().__init__()
        self.dense_norm = _BatchNorm(3 * config.embedding_size)
        self.dense_dropout = nn.Dropout(config.dropout_rate("output"))
        self.dense = nn.Linear(3 * config.embedding_size, config.classifier_size)
        self.out_norm = _BatchNorm(config.classifier_size)
        self.out_dropout = nn.Dropout(config.classifier_dropout)
        self.out_proj = nn.Linear(config.classifier_size, config.num_labels)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.dense(self.dense_dropout(self.dense_norm(features))).relu()
        return self.out_proj(self.out_dropout(self.out_norm(hidden)))


@torch.compiler.disable
def concat_pool(
    encoder: AWDLSTMModel,
    input_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    mask: Tensor,
    reverse: bool,
    hidden_states: list[Tensor] | None = None,
    noise_alpha: float = 0.0,
) -> Tensor:
    """Encode the texts, and return the concatenation of each one's last, maximum and mean hidden state.

    A long text is read in chunks, with the state carried over. Only each row's final `chunk_length` tokens keep a
    gradient, which bounds the memory. Each layer's output is added to any `hidden_states`.
    """
    device = device_of(input_ids, inputs_embeds)
    if is_capturing_graph():  # which cannot hold a number of chunks that depends on the data
        rows = PaddedRows(mask.to(device), reverse)
        return rows.pool(encoder.encode(input_ids, inputs_embeds, rows, None, hidden_states, noise_alpha)[0], "concat")

    mask = mask.cpu()  # the one read from the device
    lengths = mask.sum(1, keepdim=True)
    tokens_so_far = mask.cumsum(1)
    tokens_left = tokens_so_far - 1 if reverse else lengths - tokens_so_far
    chunk_indices = tokens_left // encoder.config.chunk_length  # counted from the end, so the last chunk is 0
    num_chunks = max(math.ceil(int(lengths.max()) / encoder.config.chunk_length), 1)
    state = None
    chunk_states: list[Tensor] | None = None if hidden_states is None else []
    total = torch.zeros((), device=device)
    count = torch.zeros((), dtype=torch.long, device=device)
    running_max = total - 1  # an LSTM's outputs lie above -1
    for chunk in reversed(range(num_chunks)):
        with torch.set_grad_enabled(torch.is_grad_enabled() and chunk == 0):
            packing = Packing.from_mask(mask & (chunk_indices == chunk), reverse, device)
            hidden, state = encoder.encode(input_ids, inputs_embeds, packing, state, chunk_states, noise_alpha)
            total = total + packing.sum(hidden)
            count = count + packing.lengths[:, None]
            running_max = torch.where(
                packing.lengths[:, None] > 0, packing.max(hidden).maximum(running_max), running_max
            )
    if hidden_states is not None and chunk_states is not None:  # Each chunk's are zero outside it.
        depth = len(encoder.layers)
        hidden_states += [reduce(torch.add, chunk_states[layer::depth]) for layer in range(depth)]
    return torch.cat([packing.last(hidden), running_max * (count > 0), total / count.clamp(min=1)], dim=1)


class AWDLSTMForSequenceClassification(WordModel):
    """ULMFiT's classifier: `AWDLSTMModel`, concat pooling, and two linear layers with batch norm.

    It takes text in reading order, whatever `config.direction` is. With `direction="both"` it holds two classifiers,
    and its logits are the log of their mean probabilities. For regression and multi-label classification they are the
    mean of the two classifiers' logits.

    Args:
        config: The model's configuration.

    Example:
        ```python
        model = AWDLSTMForSequenceClassification.from_pretrained("language_model_folder", num_labels=5)
        model(**tokenizer(["A good film."], return_tensors="pt")).logits  # shape (1, 5)
        ```
    """

    config_class = AWDLSTMConfig
    _auto_class = "AutoModelForSequenceClassification"
    _keys_to_ignore_on_load_unexpected = ["lm_head"]
    min_train_batch_size = 8  # In smaller batches, the statistics of the head's batch norm are mostly noise.
    accepts_loss_kwargs = False

    def __init__(self, config: AWDLSTMConfig) -> None:
        super().__init__(config)
        self.model = AWDLSTMModel(config)
        self.classifier = PoolingHead(config)
        if config.direction == "both":
            self.backward_model = AWDLSTMModel(config)
            self.backward_classifier = PoolingHead(config)
        self.post_init()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        """Resize the embedding of each direction."""
        if self.config.direction == "both":
            self.backward_model.resize_token_embeddings(*args, **kwargs)
        return super().resize_token_embeddings(*args, **kwargs)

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
        if self.config.direction == "both" and inputs_embeds is not None:
            raise ValueError('With direction="both", each direction has its own embedding. Pass input_ids.')
        mask, inputs_embeds, states = self.read_inputs(input_ids, attention_mask, inputs_embeds, output_hidden_states)
        is_backward = self.config.direction == "backward"
        logits = self.classifier(concat_pool(self.model, input_ids, inputs_embeds, mask, is_backward, states))
        if self.config.direction == "both":
            alpha = neftune_alpha(self.model.embedding)  # Trainer hooks only the first of the two embeddings
            features = concat_pool(self.backward_model, input_ids, None, mask, reverse=True, noise_alpha=alpha)
            backward_logits = self.backward_classifier(features)
            if self.config.problem_type in ("regression", "multi_label_classification"):
                logits = (logits + backward_logits) / 2
            else:
                logits = torch.logaddexp(logits.log_softmax(1), backward_logits.log_softmax(1)) - math.log(2)
        return self.classifier_output(logits, labels, tuple(states) if states else None)
