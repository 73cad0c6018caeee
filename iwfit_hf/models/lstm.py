"""The LSTM classifier of Wang et al. 2019."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .base import PooledClassifier, ReluHead, WordModel, WordModelConfig, device_of, embed_packed, record_state
from .packing import POOLINGS, order_tokens
from .plain import can_bypass
from .recurrence import run_lstm


class LSTMConfig(WordModelConfig):
    """The configuration of `LSTMModel` and its classifier. The defaults are the sizes of Wang et al. 2019.

    Args:
        vocab_size: The number of tokens in the vocabulary.
        pad_token_id: The token that counts as padding where there is no `attention_mask`.
        embedding_size: The width of the word vectors.
        hidden_size: The width of the LSTM layer.
        classifier_size: The width of the classifier's ReLU layer.
        dropout: The dropout rate before and after the ReLU layer.
        pooling: How a text's hidden states become one vector: `mean`, `last`, `max`, or `concat` for all three.

    Example:
        ```python
        config = LSTMConfig(vocab_size=len(tokenizer), num_labels=5, pooling="concat")
        ```
    """

    model_type = "iwfit_lstm"
    auto_classes = {
        "AutoModel": "lstm.LSTMModel",
        "AutoModelForSequenceClassification": "lstm.LSTMForSequenceClassification",
    }

    embedding_size: int = 100
    hidden_size: int = 200
    classifier_size: int = 200
    dropout: float = 0.2
    pooling: str = "mean"

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.require_one_of("pooling", POOLINGS)


class LSTMModel(WordModel):
    """A word embedding and one LSTM layer, without a head. Padding on either side never changes an output.

    Args:
        config: The model's configuration.

    Example:
        ```python
        model = LSTMModel(LSTMConfig(vocab_size=len(tokenizer)))
        model(**tokenizer(["A good film."], return_tensors="pt")).pooler_output  # shape (1, 200)
        ```
    """

    config_class = LSTMConfig
    _auto_class = "AutoModel"

    def __init__(self, config: LSTMConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        self.lstm = nn.LSTM(config.embedding_size, config.hidden_size, batch_first=True)
        self.post_init()

    @torch.compiler.disable  # the shapes depend on the data, and the loop over time would be unrolled
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pooled_only: bool = False,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: object,
    ) -> BaseModelOutputWithPooling:
        """Return `last_hidden_state`, which is zero at padding, and its pooling over each text as `pooler_output`.

        Args:
            input_ids: Token ids, of shape (batch, length).
            attention_mask: 1 for tokens and 0 for padding. Without it, `config.pad_token_id` marks the padding.
            pooled_only: Leave out `last_hidden_state`, which saves a copy.
            inputs_embeds: Word vectors in place of `input_ids`, of shape (batch, length, embedding size).
            output_hidden_states: Return the embeddings and each layer's output as `hidden_states`.
        """
        mask, inputs_embeds, states = self.read_inputs(input_ids, attention_mask, inputs_embeds, output_hidden_states)
        packing = order_tokens(mask, device_of(input_ids, inputs_embeds))
        if (
            input_ids is not None
            and inputs_embeds is None
            and input_ids.device.type == "cpu"
            and can_bypass(self.embedding, nn.Embedding)
        ):
            # Each distinct word is embedded, and projected by the LSTM, only once.
            words, index = packing.pack(input_ids).long().unique(return_inverse=True)
            vectors = self.embedding(words[None])[0]
        else:  # on an accelerator, `unique` would wait for the device
            vectors = embed_packed(self.embedding, input_ids, inputs_embeds, packing)
            index = None
        hidden, _state = run_lstm(self.lstm, vectors, packing, index=index)
        hidden = record_state(hidden, packing, states)
        return BaseModelOutputWithPooling(
            last_hidden_state=None if pooled_only else packing.unpack(hidden),
            pooler_output=packing.pool(hidden, self.config.pooling),
            hidden_states=tuple(states) if states else None,
        )


class LSTMForSequenceClassification(PooledClassifier):
    """The LSTM classifier of Wang et al. 2019: `LSTMModel`, pooled over each text, then a ReLU layer and the logits.

    As in transformers, `config.problem_type` chooses the loss, and is otherwise inferred from the labels.

    Args:
        config: The model's configuration.

    Example:
        ```python
        model = LSTMForSequenceClassification(LSTMConfig(vocab_size=len(tokenizer), num_labels=5))
        model(**tokenizer(["A good film."], return_tensors="pt")).logits  # shape (1, 5)
        ```
    """

    config_class = LSTMConfig

    def __init__(self, config: LSTMConfig) -> None:
        super().__init__(config)
        self.model = LSTMModel(config)
        pooled_size = 3 * config.hidden_size if config.pooling == "concat" else config.hidden_size
        self.classifier = ReluHead(pooled_size, config)
        self.post_init()
