"""The convolutional classifier of Kim 2014, under the head of Wang et al. 2019."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling, SequenceClassifierOutput

from .base import ReluHead, WordModel, WordModelConfig
from .convolution import all_windows, best_windows
from .packing import real_tokens


class TextCNNConfig(WordModelConfig):
    """`num_filters` filters for each of the `kernel_sizes`."""

    model_type = "iwfit_textcnn"

    embedding_size: int = 100
    kernel_sizes: tuple[int, ...] | list[int] = (3, 4, 5)
    num_filters: int = 100
    classifier_size: int = 200
    dropout: float = 0.2

    def __post_init__(self, **kwargs: Any) -> None:
        self.kernel_sizes = list(self.kernel_sizes)  # as JSON gives it back, so that a reloaded config is equal
        super().__post_init__(**kwargs)


class TextCNNModel(WordModel):
    """Each filter's strongest response to the text. `last_hidden_state` is that vector as a sequence of one."""

    config_class = TextCNNConfig
    _auto_class = "AutoModel"

    def __init__(self, config: TextCNNConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        self.convs = nn.ModuleList(
            nn.Conv1d(config.embedding_size, config.num_filters, k) for k in config.kernel_sizes
        )
        self.post_init()

    @torch.compiler.disable  # the shapes depend on the data
    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> BaseModelOutputWithPooling:
        mask = real_tokens(input_ids, attention_mask, self.config.pad_token_id)
        convolve = best_windows if input_ids.device.type == "cpu" else all_windows
        features = convolve(self.embedding, list(self.convs), input_ids.long(), mask).relu()
        return BaseModelOutputWithPooling(last_hidden_state=features[:, None], pooler_output=features)


class TextCNNForSequenceClassification(WordModel):
    """`TextCNNModel` under a ReLU layer."""

    config_class = TextCNNConfig
    _auto_class = "AutoModelForSequenceClassification"
    accepts_loss_kwargs = False

    def __init__(self, config: TextCNNConfig) -> None:
        super().__init__(config)
        self.model = TextCNNModel(config)
        self.classifier = ReluHead(config.num_filters * len(config.kernel_sizes), config)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **_: Any
    ) -> SequenceClassifierOutput:
        return self.classified(self.classifier(self.model(input_ids, attention_mask).pooler_output), labels)
