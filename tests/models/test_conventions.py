"""What transformers' common model tests ask of every `PreTrainedModel`, as far as it applies without attention."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import iwfit_hf as models

SIZES = {"vocab_size": 20, "embedding_size": 6}
LSTM = models.LSTMConfig(hidden_size=7, classifier_size=5, pooling="concat", **SIZES)
CNN = models.TextCNNConfig(num_filters=3, kernel_sizes=(2, 3), classifier_size=5, **SIZES)
AWD = {"hidden_size": 7, "num_hidden_layers": 2, "classifier_size": 5, **SIZES}
# Each model with its config, and the shapes of its hidden states after the embeddings.
MODELS = {
    "lstm": (models.LSTMModel, LSTM, [(5, 7)]),
    "lstm classifier": (models.LSTMForSequenceClassification, LSTM, [(5, 7)]),
    "cnn": (models.TextCNNModel, CNN, [(1, 6)]),
    "cnn classifier": (models.TextCNNForSequenceClassification, CNN, [(1, 6)]),
    "awd": (models.AWDLSTMModel, models.AWDLSTMConfig(direction="backward", **AWD), [(5, 7), (5, 6)]),
    "awd language model": (models.AWDLSTMForCausalLM, models.AWDLSTMConfig(**AWD), [(5, 7), (5, 6)]),
    "awd classifier": (models.AWDLSTMForSequenceClassification, models.AWDLSTMConfig(**AWD), [(5, 7), (5, 6)]),
}
IDS = torch.tensor([[3, 4, 3, 6, 7], [0, 0, 8, 9, 3], [5, 0, 0, 0, 0]])
MASK = (IDS != 0).long()


def build(name, **fields):
    torch.manual_seed(0)
    model_class, config, _ = MODELS[name]
    config = copy.deepcopy(config)
    config.update(fields)
    model = model_class(config)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.6)
    return model.eval()


@pytest.fixture(params=MODELS)
def name(request):
    return request.param


@pytest.fixture
def model(name):
    return build(name)


def with_gradients(output, model):
    return output, torch.autograd.grad(output.sin().sum(), list(model.parameters()))


def test_the_first_argument_is_the_main_input(model):
    assert next(iter(inspect.signature(model.forward).parameters)) == model.main_input_name == "input_ids"


def test_embeddings_give_the_outputs_and_gradients_of_their_ids(model):
    embed = model.get_input_embeddings()
    given = with_gradients(model(inputs_embeds=embed(IDS), attention_mask=MASK)[0], model)
    torch.testing.assert_close(given, with_gradients(model(IDS)[0], model))
    torch.testing.assert_close(model(inputs_embeds=embed(IDS[:1]))[0], model(IDS[:1])[0])


def test_in_training_the_embeddings_get_a_gradient_except_at_padding(model):
    vectors = torch.randn(3, 5, 6, requires_grad=True)
    model.train()(inputs_embeds=vectors, attention_mask=MASK)[0].sin().sum().backward()
    assert vectors.grad[MASK == 1].any()
    assert not vectors.grad[MASK == 0].any()


@pytest.mark.parametrize("inputs", [{}, {"input_ids": IDS, "inputs_embeds": torch.zeros(3, 5, 6)}])
def test_exactly_one_input_is_needed(model, inputs):
    with pytest.raises(ValueError, match="exactly one of input_ids and inputs_embeds"):
        model(**inputs)


def test_hidden_states_are_the_embeddings_and_each_layers_output(model, name):
    output = model(IDS, output_hidden_states=True)
    assert [state.shape for state in output.hidden_states] == [(3, *shape) for shape in [(5, 6), *MODELS[name][2]]]
    torch.testing.assert_close(output.hidden_states[0], model.get_input_embeddings()(IDS))
    torch.testing.assert_close(output.hidden_states[-1], model.base_model(IDS).last_hidden_state)
    torch.testing.assert_close(output[0], model(IDS)[0])
    assert model(IDS).hidden_states is None
    configured = build(name, output_hidden_states=True)
    torch.testing.assert_close(configured(IDS).hidden_states, output.hidden_states)
    assert configured(IDS, output_hidden_states=False).hidden_states is None


def test_gradients_pass_through_the_hidden_states(model):
    output = model(IDS, output_hidden_states=True)
    assert all(gradient.any() for gradient in torch.autograd.grad(output[0].sin().sum(), output.hidden_states))


def test_chunks_give_the_same_hidden_states():
    whole, chunked = (build("awd classifier", chunk_length=n)(IDS, output_hidden_states=True) for n in (9, 2))
    torch.testing.assert_close(chunked.hidden_states, whole.hidden_states)


def test_two_directions_need_ids():
    model = build("awd classifier", direction="both")
    torch.testing.assert_close(model(IDS, output_hidden_states=True).logits, model(IDS).logits)
    with pytest.raises(ValueError, match="its own embedding. Pass input_ids"):
        model(inputs_embeds=torch.zeros(3, 5, 6))


@pytest.mark.parametrize("hidden", [False, True])
def test_a_tuple_holds_the_same_outputs(model, name, hidden):
    labels = IDS if "language" in name else torch.tensor([0, 1, 1])
    inputs = {"input_ids": IDS, "labels": labels, "output_hidden_states": hidden}
    for found in (model(**inputs, return_dict=False), build(name, return_dict=False)(**inputs)):
        assert type(found) is tuple
        torch.testing.assert_close(found, tuple(model(**inputs).values()))


def test_generate_takes_embeddings_and_returns_hidden_states():
    model = build("awd language model")
    options = {"attention_mask": MASK[:2], "max_new_tokens": 4}
    expected = model.generate(IDS[:2], output_hidden_states=True, return_dict_in_generate=True, **options)
    found = model.generate(inputs_embeds=model.get_input_embeddings()(IDS[:2]), **options)
    assert found.tolist() == expected.sequences[:, 5:].tolist()
    torch.testing.assert_close(expected.hidden_states[0], model(IDS[:2], output_hidden_states=True).hidden_states)


@pytest.mark.parametrize("direction", ["forward", "both"])
@pytest.mark.parametrize("size", [12, 25])
def test_resizing_the_vocabulary_keeps_the_known_words(name, size, direction, tmp_path):
    model = build(name, **{"direction": direction} if name == "awd classifier" else {})
    before = model(IDS)[0]
    model.resize_token_embeddings(size, mean_resizing=False)
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path)
    assert {len(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)} == {size}
    torch.testing.assert_close(model(IDS)[0][..., :12], before[..., :12])


def test_the_embedding_can_be_replaced(model):
    embedding = nn.Embedding(20, 6)
    expected = model(inputs_embeds=embedding(IDS), attention_mask=MASK)[0]
    model.set_input_embeddings(embedding)
    assert model.get_input_embeddings() is embedding
    torch.testing.assert_close(model(IDS)[0], expected)


def test_copies_give_the_same_output(model, tmp_path):
    model.save_pretrained(tmp_path)
    loaded, problems = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other(IDS)[0], model(IDS)[0], atol=0, rtol=0)


def test_weights_that_a_checkpoint_lacks_are_initialized(model):
    loaded = type(model).from_pretrained(None, config=model.config, state_dict={})
    assert all(value.isfinite().all() and value.abs().max() <= 1 for value in loaded.state_dict().values())
    assert all(value.any() for key, value in loaded.named_parameters() if "weight" in key)
