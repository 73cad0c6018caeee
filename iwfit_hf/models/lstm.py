"""The LSTM classifier of Wang et al. 2019."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling, SequenceClassifierOutput

from .base import ReluHead, WordModel, WordModelConfig, embed_packed, is_hooked
from .packing import POOLINGS, Packing, real_tokens
from .recurrence import run_lstm


class LSTMConfig(WordModelConfig):
    """The defaults are the paper's sizes. `pooling` is `mean`, `last`, `max`, or `concat` for all three."""

    model_type = "iwfit_lstm"

    embedding_size: int = 100
    hidden_size: int = 200
    classifier_size: int = 200
    dropout: float = 0.2
    pooling: str = "mean"

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.require_one_of("pooling", POOLINGS)


class LSTMModel(WordModel):
    """Word vectors and one LSTM layer. `last_hidden_state` is zero at padding."""

    config_class = LSTMConfig
    _auto_class = "AutoModel"

    def __init__(self, config: LSTMConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        self.lstm = nn.LSTM(config.embedding_size, config.hidden_size, batch_first=True)
        self.post_init()

    @torch.compiler.disable  # the shapes depend on the data, and the loop over time would be unrolled
    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, pooled_only: bool = False, **_: Any
    ) -> BaseModelOutputWithPooling:
        packing = Packing.of(real_tokens(input_ids, attention_mask, self.config.pad_token_id), device=input_ids.device)
        if input_ids.device.type == "cpu" and not is_hooked(self.embedding):
            words, index = packing.pack(input_ids).long().unique(return_inverse=True)
            vectors = self.embedding(words[None])[0]
        else:  # `unique` would wait for the device
            vectors, index = embed_packed(self.embedding, input_ids, packing), None
        hidden, _state = run_lstm(self.lstm, vectors, packing, index=index)
        return BaseModelOutputWithPooling(
            last_hidden_state=None if pooled_only else packing.unpack(hidden),
            pooler_output=packing.pool(hidden, self.config.pooling),
        )


class LSTMForSequenceClassification(WordModel):
    """`LSTMModel`, pooled over the real tokens, under a ReLU layer."""

    config_class = LSTMConfig
    _auto_class = "AutoModelForSequenceClassification"
    accepts_loss_kwargs = False

    def __init__(self, config: LSTMConfig) -> None:
        super().__init__(config)
        self.model = LSTMModel(config)
        self.classifier = ReluHead(config.hidden_size * (3 if config.pooling == "concat" else 1), config)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **_: Any
    ) -> SequenceClassifierOutput:
        features = self.model(input_ids, attention_mask, pooled_only=True).pooler_output
        return self.classified(self.classifier(features), labels)
