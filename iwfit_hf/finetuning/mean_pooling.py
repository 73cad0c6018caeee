"""Makes a stock BERT or RoBERTa classifier read the mean of its tokens' states, as sentence encoders are read.

Those classes read the first token, through a dense layer and a tanh. One more stock layer, which attends evenly and
drowns its residual, puts the mean there. The output layer then gets `tanh(0.2 * LayerNorm(30 * mean + first token))`.

The model has this layer while it trains too, frozen, so every checkpoint opens without this package and gives the
logits that were scored.
"""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

# For each model type, the dense layer between the first token and the tanh.
POOLERS = {
    "bert": "bert.pooler.dense",
    "camembert": "classifier.dense",
    "roberta": "classifier.dense",
    "xlm-roberta": "classifier.dense",
}
MEAN_GAIN = 30.0
POOLER_GAIN = 0.2  # keeps the tanh nearly linear
NEGLIGIBLE = 1e-6  # in place of 0, since DoRA and quantizers divide by a weight's norm


def can_read_mean(config: PreTrainedConfig) -> bool:
    return config.model_type in POOLERS and not config.is_decoder


def reads_mean(config: PreTrainedConfig) -> bool:
    """Whether the model's last layer is the one that `add_mean_layer` adds."""
    return getattr(config, "iwfit_pooling", None) == "mean"


@torch.no_grad()
def add_mean_layer(model: PreTrainedModel) -> None:
    """Make a sequence classifier read the mean, in place. Its output layer must be trained afterwards."""
    config = model.config
    layers = model.base_model.encoder.layer
    layer = type(layers[-1])(config, layer_idx=len(layers)).to(model.device, model.dtype).train(model.training)
    for module in layer.modules():
        if isinstance(module, nn.Linear):
            module.weight.fill_(NEGLIGIBLE)
            module.bias.zero_()
    identity = torch.eye(config.hidden_size)
    layer.attention.self.value.weight.copy_(identity)
    layer.attention.output.dense.weight.copy_(MEAN_GAIN * identity)
    layers.append(layer)
    pooler = model.get_submodule(POOLERS[config.model_type])
    pooler.weight.copy_(POOLER_GAIN * identity)
    pooler.bias.zero_()
    config.num_hidden_layers += 1
    config.classifier_dropout = 0.0
    config.iwfit_pooling = "mean"
    freeze_mean_layer(model)


def freeze_mean_layer(model: PreTrainedModel) -> None:
    """Keep the mean's layer and the pooler fixed, and turn off the dropout from there up."""
    layer = model.base_model.encoder.layer[-1]
    layer.requires_grad_(False)
    model.get_submodule(POOLERS[model.config.model_type]).requires_grad_(False)
    head = [child for child in model.children() if child is not model.base_model]
    for module in nn.ModuleList([layer, *head]).modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
