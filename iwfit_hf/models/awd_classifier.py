"""ULMFiT's classifier (Howard and Ruder 2018): concat pooling over an AWD-LSTM, in one direction or both."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_outputs import SequenceClassifierOutput

from .awd_lstm import AWDLSTMConfig, AWDLSTMModel
from .base import WordModel, neftune_alpha
from .packing import Packing, real_tokens


class _BatchNorm(nn.BatchNorm1d):
    def forward(self, input: Tensor) -> Tensor:
        if len(input) > 1:
            return super().forward(input)
        # One row has no variance, so it is scaled as in evaluation.
        return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class PoolingHead(nn.Module):
    """Two blocks of batch norm, dropout and a linear layer."""

    def __init__(self, config: AWDLSTMConfig) -> None:
        super().__init__()
        self.dense_norm = _BatchNorm(3 * config.embedding_size)
        self.dense_dropout = nn.Dropout(config.rate("output"))
        self.dense = nn.Linear(3 * config.embedding_size, config.classifier_size)
        self.out_norm = _BatchNorm(config.classifier_size)
        self.out_dropout = nn.Dropout(config.classifier_dropout)
        self.out_proj = nn.Linear(config.classifier_size, config.num_labels)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.dense(self.dense_dropout(self.dense_norm(features))).relu()
        return self.out_proj(self.out_dropout(self.out_norm(hidden)))


@torch.compiler.disable
def concat_pool(
    encoder: AWDLSTMModel, input_ids: Tensor, mask: Tensor, reverse: bool, noise_alpha: float = 0.0
) -> Tensor:
    """[last, max, mean] over the whole text, read in chunks with the state carried.

    Only each row's final `chunk_length` tokens keep a gradient, which bounds the memory.
    """
    device, mask = input_ids.device, mask.cpu()  # the one read from the device
    lengths, seen = mask.sum(1, keepdim=True), mask.cumsum(1)
    chunks_to_come = (seen - 1 if reverse else lengths - seen) // encoder.config.chunk_length
    state, total, count = None, torch.zeros((), device=device), torch.zeros((), dtype=torch.long, device=device)
    peak = total - 1  # an LSTM's outputs lie above -1
    for chunk in reversed(range(max(math.ceil(int(lengths.max()) / encoder.config.chunk_length), 1))):
        with torch.set_grad_enabled(torch.is_grad_enabled() and chunk == 0):
            packing = Packing.of(mask & (chunks_to_come == chunk), reverse, device)
            hidden, state = encoder.encode(input_ids, packing, state, noise_alpha)
            total, count = total + packing.sum(hidden), count + packing.lengths[:, None]
            peak = torch.where(packing.lengths[:, None] > 0, packing.max(hidden).maximum(peak), peak)
    return torch.cat([packing.last(hidden), peak * (count > 0), total / count.clamp(min=1)], dim=1)


class AWDLSTMForSequenceClassification(WordModel):
    """Takes text in reading order, whatever `config.direction` is.

    With `direction="both"` it holds two classifiers, and its logits are the log of their mean probabilities. For
    scores or several labels a row, they are the mean of the two's.
    """

    config_class = AWDLSTMConfig
    _auto_class = "AutoModelForSequenceClassification"
    _keys_to_ignore_on_load_unexpected = ["lm_head"]
    accepts_loss_kwargs = False

    def __init__(self, config: AWDLSTMConfig) -> None:
        super().__init__(config)
        self.model = AWDLSTMModel(config)
        self.classifier = PoolingHead(config)
        if config.direction == "both":
            self.backward_model = AWDLSTMModel(config)
            self.backward_classifier = PoolingHead(config)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **_: Any
    ) -> SequenceClassifierOutput:
        mask = real_tokens(input_ids, attention_mask, self.config.pad_token_id)
        logits = self.classifier(concat_pool(self.model, input_ids, mask, self.config.direction == "backward"))
        if self.config.direction == "both":
            alpha = neftune_alpha(self.model.embedding)  # Trainer hooks only the first of the two embeddings
            features = concat_pool(self.backward_model, input_ids, mask, reverse=True, noise_alpha=alpha)
            other = self.backward_classifier(features)
            if self.config.problem_type in ("regression", "multi_label_classification"):
                logits = (logits + other) / 2
            else:
                logits = torch.logaddexp(logits.log_softmax(1), other.log_softmax(1)) - math.log(2)
        return self.classified(logits, labels)
