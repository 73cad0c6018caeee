"""The trainer for TRL against TRL's own, and against IW-Fit written out for one example at a time."""

import sys

import datasets
import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers as tf
import trl
from tokenizers import Tokenizer, models, pre_tokenizers

from iwfit_hf import (
    FineTuningConfig,
    InstanceWeightedSFTTrainer,
    InstanceWeightedTrainer,
    WeightingConfig,
    report_table,
    write_report,
)

from tests.launching import launch, python
from tests.tiny import arguments, assert_same_parameters, assert_same_run, reference, skipping_as_for_a_wide_model

WORDS = ["<pad>", "<eos>", "user", "assistant", *(f"w{n}" for n in range(26))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content }} <eos> "
    "{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
)
JOINED = {
    "padding_free": {"padding_free": True, "max_length": None},
    "padding_free_to_8": {"padding_free": True, "max_length": None, "pad_to_multiple_of": 8},
    "bfd": {"packing": True, "max_length": 48},
    "bfd_flat": {"packing": True, "max_length": 48, "padding_free": True},
    "bfd_split": {"packing": True, "max_length": 16, "packing_strategy": "bfd_split"},
    "wrapped": {"packing": True, "max_length": 16, "packing_strategy": "wrapped"},
}
METRICS = ["loss", "entropy", "mean_token_accuracy", "num_tokens"]


def tokenizer():
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", chat_template=TEMPLATE
    )


def model(kind=tf.LlamaConfig, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = kind(vocab_size=len(WORDS), num_hidden_layers=1, initializer_range=0.3, eos_token_id=1, **sizes, **more)
    return tf.AutoModelForCausalLM.from_config(config)


def examples(form="completion", count=16):
    rng = np.random.default_rng(0)
    pairs = [[" ".join(rng.choice(WORDS[4:], 1 + int(18 * rng.random() ** 3))) for _ in "qa"] for _ in range(count)]
    shapes = {
        "text": lambda q, a: {"text": f"{q} {a}"},
        "completion": lambda q, a: {"prompt": q, "completion": f" {a}"},
        "chat": lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
    }
    return datasets.Dataset.from_list([shapes[form](*pair) | {"w": n % 4 / 2} for n, pair in enumerate(pairs)])


def fit(folder, data=None, weighting="uniform", start=None, lora=False, resume=None, finetuning=None, **options):
    """With `weighting=None`, by TRL's own trainer."""
    options = {"bf16": False, "learning_rate": 0.1, "epochs": 3, "logging_steps": 1} | options
    our_options = {"weighting": weighting, "finetuning": finetuning} if weighting else {}
    trainer = (InstanceWeightedSFTTrainer if weighting else trl.SFTTrainer)(
        start or model(),
        arguments(folder, trl.SFTConfig, **options),
        train_dataset=examples() if data is None else data,
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM") if lora else None,
        **our_options,
    )
    trainer.train(resume)
    return trainer


def logged(trainer, names=METRICS):
    return np.array([[entry[name] for name in names] for entry in trainer.state.log_history if "loss" in entry])


def assert_as_trl(folder, form="completion", **options):
    ours, theirs = (fit(folder, examples(form), one, **options) for one in ("uniform", None))
    assert_same_parameters(ours, theirs)
    np.testing.assert_allclose(logged(ours), logged(theirs), atol=1e-4)
    return ours


@pytest.mark.parametrize("options", [{}, {"lora": True}, {"batch": 4, "accumulate": 2}])
@pytest.mark.parametrize("form", ["text", "completion", "chat"])
def test_uniform_is_trls_own_training(form, options, tmp_path):
    assert_as_trl(tmp_path, form, assistant_only_loss=form == "chat", train_sampling_strategy="random", **options)


@pytest.mark.parametrize("name", JOINED)
def test_so_it_is_when_rows_are_joined(name, tmp_path):
    ours = assert_as_trl(tmp_path, batch=2, accumulate=2, shuffle_dataset=True, **JOINED[name])
    assert len(ours.loss_history) == 16


def test_neither_training_nor_the_report_builds_logits_or_runs_padding(tmp_path):
    start = model()
    tokens = []
    start.model.layers[0].mlp.register_forward_hook(lambda module, states, _: tokens.append(states[0][..., 0].numel()))
    start.lm_head.register_forward_hook(lambda *_: pytest.fail("the logits were computed"))
    with skipping_as_for_a_wide_model():
        trainer = fit(tmp_path, start=start)
        write_report(trainer)
    assert sum(tokens) == 4 * sum(len(row["input_ids"]) for row in trainer.tokenized_rows)


def test_adalora_has_trls_loss(tmp_path):
    def adapted():
        config = peft.AdaLoraConfig(task_type="CAUSAL_LM", init_r=4, target_r=2, total_step=6)
        return peft.get_peft_model(model(), config)

    ours, theirs = (fit(tmp_path, weighting=rule, start=adapted()) for rule in ("uniform", None))
    assert_same_parameters(ours, theirs)
    np.testing.assert_allclose(logged(ours), logged(theirs), atol=1e-4)


def test_an_empty_row_keeps_its_place_in_the_report(tmp_path):
    data = datasets.Dataset.from_dict({"input_ids": [[4, 5, 6, 1], [], [7, 8, 1], [9, 4, 1]]})
    write_report(fit(tmp_path, data, per_device_eval_batch_size=1, **JOINED["bfd"]))
    assert list(pd.read_csv(tmp_path / "_iwfit/report.csv").final_loss.notna()) == [True, False, True, True]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_mixing_the_two_trainers_by_hand_is_refused(tmp_path):
    both = type("Both", (InstanceWeightedTrainer, trl.SFTTrainer), {})
    args = arguments(tmp_path, trl.SFTConfig, bf16=False)
    with pytest.raises(ValueError, match="use InstanceWeightedSFTTrainer"):
        both(model(), args, train_dataset=examples(), processing_class=tokenizer()).train()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_routers_loss_is_kept(accumulate, tmp_path):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "router_aux_loss_coef": 0.5}
    ours, theirs = (
        fit(tmp_path, weighting=one, start=model(tf.MixtralConfig, **experts), accumulate=accumulate)
        for one in ("uniform", None)
    )
    assert_same_parameters(ours, theirs)
    np.testing.assert_allclose(logged(ours, ["loss", "aux_loss"]), logged(theirs, ["loss", "aux_loss"]), atol=1e-4)


def alone(model, batch):
    losses = [model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss for row in batch]
    return torch.stack(losses), [sum(label != -100 for label in row["labels"][1:]) for row in batch]


@pytest.mark.parametrize("options", [{}, *(JOINED[name] for name in ("padding_free_to_8", "bfd", "bfd_flat"))])
def test_weights_and_history_belong_to_the_users_rows(options, tmp_path):
    weighting = WeightingConfig(weight_column="w")
    ours = fit(tmp_path, weighting=weighting, batch=16, learning_rate=0.3, shuffle_dataset=True, **options)
    expected, losses = reference(
        model(), list(ours.tokenized_rows), batch=16, epochs=3, row_losses=alone, fixed=examples()["w"]
    )
    assert_same_parameters(ours, expected)
    assert list(ours.loss_history.to_dataset()["mean_loss"]) == pytest.approx(np.mean([*losses.values()], 1), abs=1e-5)


@pytest.mark.parametrize("options", [{}, JOINED["bfd"]])
def test_a_row_of_weight_zero_is_a_row_left_out(options, tmp_path):
    data = examples().map(lambda row: {"w": row["w"] > 0})
    ours = fit(tmp_path, data, WeightingConfig("uniform", weight_column="w"), batch=16, **options)
    assert_same_parameters(ours, fit(tmp_path, data.filter(lambda row: row["w"]), None, batch=16, **options))


def test_a_row_that_trl_drops_keeps_its_place_and_the_report_marks_the_worst_token(tmp_path):
    trainer = fit(tmp_path, max_length=8, shuffle_dataset=True, padding_free=False)
    write_report(trainer)
    table = pd.read_csv(tmp_path / "_iwfit/report.csv")
    kept = [len(prompt.split()) < 8 for prompt in examples()["prompt"]]
    assert list(table.visits) == [3 * one for one in kept] != [3] * 16
    assert list(table.error_rank.notna()) == kept
    for number in np.flatnonzero(kept):
        row = trainer.tokenized_rows[int(number)]
        actual = table.loc[number]
        logits = trainer.model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        worst = (
            1 + torch.nn.functional.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="none").argmax()
        )
        assert actual.suspect_position == worst
        assert f"{WORDS[row['labels'][worst]]}⟧" in actual.marked_text
        assert actual.prompt == examples()[int(number)]["prompt"]


@pytest.mark.parametrize("options", [{"lora": True}, JOINED["bfd"], {"finetuning": FineTuningConfig(adversarial=0.1)}])
def test_a_resume_is_exact(options, tmp_path):
    options = options | {"weighting": "soft_mixing", "batch": 2, "save_strategy": "steps", "save_steps": 4}
    whole = fit(tmp_path / "whole", train_sampling_strategy="random", **options)
    resume = str(tmp_path / "whole/checkpoint-4")
    assert_same_run(fit(tmp_path, resume=resume, train_sampling_strategy="random", **options), whole)


def test_a_stream_has_a_history_by_its_ids(tmp_path):
    data = examples().add_column("key", [f"k{n}" for n in range(16)]).to_iterable_dataset()
    ours = fit(tmp_path, data, WeightingConfig("uniform", id_column="key"), max_steps=2)
    assert_same_parameters(ours, fit(tmp_path, data, None, max_steps=2))
    assert list(ours.loss_history.to_dataset()["id"]) == [f"k{n}" for n in range(16)]
    with pytest.raises(ValueError, match="packed stream"):
        fit(tmp_path, data, max_steps=2, packing=True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_each_loss_type_works_or_is_refused(tmp_path):
    assert_as_trl(tmp_path, loss_type="chunked_nll")
    with pytest.raises(ValueError, match='loss_type="dft".* cannot be weighted by row'):
        fit(tmp_path, loss_type="dft")


def test_the_package_needs_no_trl():
    code = "import sys; sys.modules['trl'] = None; from iwfit_hf import *; "
    code += "from iwfit_hf import InstanceWeightedSFTTrainer"
    assert 'needs TRL 1.20 or newer: pip install "iwfit_hf[trl]"' in python("-c", code, exit_code=1)


def shared_runs(folder, processes):
    """13 rows, and the lines that they fill, do not divide evenly."""
    our_options = {"data": examples(count=13), "weighting": "soft_mixing", "batch": 4 // processes, "accumulate": 2}
    runs = {
        name: fit(folder, **our_options, **options) for name, options in [("padded", {}), ("packed", JOINED["bfd"])]
    }
    return {
        name: (one.model.state_dict(), list(one.loss_history.to_dataset()["mean_loss"])) for name, one in runs.items()
    }


@pytest.mark.slow
def test_two_processes_equal_one_and_trls_own(tmp_path):
    launch(__file__, tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "runs.pt"), shared_runs(tmp_path, 1), atol=1e-5, rtol=0)


if __name__ == "__main__":
    assert_as_trl(sys.argv[1], batch=2, accumulate=2)
    with skipping_as_for_a_wide_model():
        actual = shared_runs(sys.argv[1], 2)
    if torch.distributed.get_rank() == 0:
        torch.save(actual, f"{sys.argv[1]}/runs.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def test_merged_experts_are_resumed_and_ids_reach_the_report(tmp_path):
    """`save_pretrained` splits Mixtral's experts, which the model holds as one tensor."""
    data = examples().add_column("id", [f"row {n}" for n in range(16)])
    options = {"save_strategy": "epoch", "epochs": 2, "packing": True, "max_length": 48}
    whole = fit(tmp_path, data, "loss", model(tf.MixtralConfig), **options)
    first = min(tmp_path.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
    resumed = fit(tmp_path / "resumed", data, "loss", model(tf.MixtralConfig), resume=str(first), **options)
    assert_same_run(resumed, whole)
    assert list(report_table(resumed)["id"]) == list(data["id"])
