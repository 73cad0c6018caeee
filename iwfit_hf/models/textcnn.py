"""The convolutional classifier of Kim 2014, under the head of Wang et al. 2019."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .base import PooledClassifier, ReluHead, WordModel, WordModelConfig, device_of, embed_padded
from .convolution import packed_conv_max_pool, padded_conv_max_pool
from .plain import can_bypass


class TextCNNConfig(WordModelConfig):
    """The configuration of `TextCNNModel` and its classifier.

    Args:
        vocab_size: The number of tokens in the vocabulary.
        pad_token_id: The token that counts as padding where there is no `attention_mask`.
        embedding_size: The width of the word vectors.
        kernel_sizes: The widths of the convolutions, in tokens.
        num_filters: The number of filters for each kernel size.
        classifier_size: The width of the classifier's ReLU layer.
        dropout: The dropout rate before and after the ReLU layer.

    Example:
        ```python
        config = TextCNNConfig(vocab_size=len(tokenizer), num_labels=5, kernel_sizes=(2, 3))
        ```
    """

    model_type = "iwfit_textcnn"
    auto_classes = {
        "AutoModel": "textcnn.TextCNNModel",
        "AutoModelForSequenceClassification": "textcnn.TextCNNForSequenceClassification",
    }

    embedding_size: int = 100
    kernel_sizes: tuple[int, ...] | list[int] = (3, 4, 5)
    num_filters: int = 100
    classifier_size: int = 200
    dropout: float = 0.2

    def __post_init__(self, **kwargs: Any) -> None:
        self.kernel_sizes = list(self.kernel_sizes)  # as JSON gives it back, so that a reloaded config is equal
        super().__post_init__(**kwargs)


class TextCNNModel(WordModel):
    """A word embedding, convolutions and max pooling (Kim 2014), without a head. Padding never changes an output.

    Args:
        config: The model's configuration.

    Example:
        ```python
        model = TextCNNModel(TextCNNConfig(vocab_size=len(tokenizer)))
        model(**tokenizer(["A good film."], return_tensors="pt")).pooler_output  # shape (1, 300)
        ```
    """

    config_class = TextCNNConfig
    _auto_class = "AutoModel"

    def __init__(self, config: TextCNNConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        self.convs = nn.ModuleList(
            nn.Conv1d(config.embedding_size, config.num_filters, kernel_size) for kernel_size in config.kernel_sizes
        )
        self.post_init()

    @torch.compiler.disable  # the shapes depend on the data
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: object,
    ) -> BaseModelOutputWithPooling:
        """Return each filter's maximum as `pooler_output`, and as a sequence of length 1 in `last_hidden_state`.

        Args:
            input_ids: Token ids, of shape (batch, length).
            attention_mask: 1 for tokens and 0 for padding. Without it, `config.pad_token_id` marks the padding.
            inputs_embeds: Word vectors in place of `input_ids`, of shape (batch, length, embedding size).
            output_hidden_states: Return the embeddings and `last_hidden_state` as `hidden_states`.
        """
        mask, inputs_embeds, states = self.read_inputs(input_ids, attention_mask, inputs_embeds, output_hidden_states)
        last_hidden_state = self._max_pool(cast(Tensor, input_ids), inputs_embeds, mask).relu()[:, None]
        return BaseModelOutputWithPooling(
            last_hidden_state=last_hidden_state,
            pooler_output=last_hidden_state[:, 0],
            hidden_states=(*states, last_hidden_state) if states else None,
        )

    def _max_pool(self, input_ids: Tensor, inputs_embeds: Tensor | None, mask: Tensor) -> Tensor:
        """Return each filter's maximum in each row, by the fastest path that the device and any hooks allow."""
        convs = list(self.convs)
        max_kernel_size = max(self.config.kernel_sizes)
        is_on_cpu = device_of(input_ids, inputs_embeds).type == "cpu"
        can_pack = is_on_cpu and all(can_bypass(conv, nn.Conv1d) for conv in convs)
        if inputs_embeds is None:
            if can_pack and can_bypass(self.embedding, nn.Embedding):  # Each distinct word is embedded only once.
                words, indices = input_ids[mask].long().unique(return_inverse=True)
                return packed_conv_max_pool(self.embedding(words[None])[0], indices, convs, max_kernel_size, mask)
            inputs_embeds = embed_padded(self.embedding, input_ids)
        if can_pack:
            vectors = inputs_embeds[mask]
            return packed_conv_max_pool(vectors, torch.arange(len(vectors)), convs, max_kernel_size, mask)
        return padded_conv_max_pool(inputs_embeds, convs, max_kernel_size, mask)


class TextCNNForSequenceClassification(PooledClassifier):
    """The CNN classifier of Wang et al. 2019: `TextCNNModel`, then a ReLU layer and the logits.

    As in transformers, `config.problem_type` chooses the loss, and is otherwise inferred from the labels.

    Args:
        config: The model's configuration.

    Example:
        ```python
        model = TextCNNForSequenceClassification(TextCNNConfig(vocab_size=len(tokenizer), num_labels=5))
        model(**tokenizer(["A good film."], return_tensors="pt")).logits  # shape (1, 5)
        ```
    """

    config_class = TextCNNConfig

    def __init__(self, config: TextCNNConfig) -> None:
        super().__init__(config)
        self.model = TextCNNModel(config)
        self.classifier = ReluHead(config.num_filters * len(config.kernel_sizes), config)
        self.post_init()
