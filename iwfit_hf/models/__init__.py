"""The word-level models. Importing this registers them with the Auto classes.

The files are flat and import nothing else from the package, because a saved model carries them as remote code.
"""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from .awd_classifier import AWDLSTMForSequenceClassification
from .awd_lstm import AWDLSTMConfig, AWDLSTMForCausalLM, AWDLSTMModel
from .lstm import LSTMConfig, LSTMForSequenceClassification, LSTMModel
from .textcnn import TextCNNConfig, TextCNNForSequenceClassification, TextCNNModel

for _config, _base, _classifier in [
    (LSTMConfig, LSTMModel, LSTMForSequenceClassification),
    (TextCNNConfig, TextCNNModel, TextCNNForSequenceClassification),
    (AWDLSTMConfig, AWDLSTMModel, AWDLSTMForSequenceClassification),
]:
    _config.register_for_auto_class()
    AutoConfig.register(_config.model_type, _config)
    AutoModel.register(_config, _base)
    AutoModelForSequenceClassification.register(_config, _classifier)
AutoModelForCausalLM.register(AWDLSTMConfig, AWDLSTMForCausalLM)
