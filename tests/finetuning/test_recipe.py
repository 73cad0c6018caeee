"""What `finetuning="recommended"` holds, by the task and the model."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from iwfit_hf import FineTuningConfig, InputError, TextCNNConfig, TextCNNForSequenceClassification

from tests import tiny
from tests.tiny import VOCAB, fit, make

NOTHING = FineTuningConfig()
HEAD_FIRST = FineTuningConfig(fit_head_first=True)


def bert(*kind, **fields):
    return tiny.bert(*kind, **{"num_labels": 20} | fields)


def recipe(folder, model):
    return make(folder, model, finetuning="recommended").finetuning


def cnn():
    return TextCNNForSequenceClassification(TextCNNConfig(vocab_size=VOCAB, num_labels=20))


def test_a_new_output_layer_is_fitted_and_a_trained_one_is_kept(tmp_path, capsys):
    assert recipe(tmp_path, bert()) == HEAD_FIRST
    assert "FineTuningConfig(fit_head_first=True)" in capsys.readouterr().out
    assert recipe(tmp_path, get_peft_model(bert(), LoraConfig(task_type="SEQ_CLS"))) == HEAD_FIRST
    assert recipe(tmp_path, fit(tmp_path, bert(), weighting="uniform", epochs=1).model) == NOTHING


def test_an_output_layer_without_a_bias_is_new_unless_a_classifier_was_saved(tmp_path):
    config = transformers.GPT2Config(vocab_size=VOCAB, n_embd=8, n_layer=1, n_head=2, num_labels=20)
    for saved, expected in [("GPT2Model", HEAD_FIRST), ("GPT2ForSequenceClassification", NOTHING)]:
        getattr(transformers, saved)(config).save_pretrained(tmp_path / saved)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / saved)
        assert recipe(tmp_path, model) == expected


@pytest.mark.parametrize("kind", ["BertForTokenClassification", "BertForMaskedLM", "BertForQuestionAnswering"])
def test_other_tasks_get_nothing(kind, tmp_path, capsys):
    assert recipe(tmp_path, bert(getattr(transformers, kind))) == NOTHING
    assert "adds nothing here" in capsys.readouterr().out


def test_a_cnn_with_random_weights_gets_nothing(tmp_path):
    assert recipe(tmp_path, cnn()) == NOTHING
    cnn().model.save_pretrained(tmp_path)
    assert recipe(tmp_path, TextCNNForSequenceClassification.from_pretrained(tmp_path)) == HEAD_FIRST


@pytest.mark.parametrize("fields", [{"num_labels": 5}, {"problem_type": "multi_label_classification"}])
def test_few_classes_and_several_labels_get_nothing(fields, tmp_path):
    assert recipe(tmp_path, bert(**fields)) == NOTHING


def test_an_unknown_value_of_finetuning_is_refused(tmp_path):
    with pytest.raises(InputError, match="finetuning='best' must be a FineTuningConfig"):
        make(tmp_path, finetuning="best")


def test_head_scale_multiplies_the_fitted_layer(tmp_path):
    def fitted(scale):
        finetuning = FineTuningConfig(fit_head_first=True, head_scale=scale)
        return fit(tmp_path, finetuning=finetuning, weighting="uniform", learning_rate=0, epochs=1).model.classifier

    torch.testing.assert_close(list(fitted(0.25).parameters()), [part / 4 for part in fitted(1).parameters()])
    with pytest.raises(InputError, match="head_scale=0 must be above 0"):
        FineTuningConfig(head_scale=0)
