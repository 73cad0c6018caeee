"""The fresh processes of test_hub.py: the Hub's address is read when its client is imported."""

import json
import sys
from pathlib import Path

TEXTS = ["The soup was cold.", "Their pizza is rather great.", "bland"]
CLASSIFIERS = ["bert", "lstm", "cnn", "ulmfit"]


def outputs(locate, **options):
    from transformers import pipeline

    found = {name: pipeline("text-classification", locate(name), **options)(TEXTS, top_k=None) for name in CLASSIFIERS}
    generate = pipeline("text-generation", locate("lm"), **options)
    return found | {"lm": generate(TEXTS[0], max_new_tokens=5, do_sample=False)}


def push():
    import pytest
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import iwfit_hf
    from iwfit_hf.cli import main

    from tests.tiny import bert, fit, make, rows

    short = ["--target", "reviews.csv", "--num_train_epochs", "1", "--push_to_hub"]
    refusals = []
    for token in ("hf_expired", "hf_reader"):
        with pytest.raises(SystemExit) as stop:
            main(["train", *short, "--hub_token", token, "--hub_model_id", "tester/lstm", "--output_dir", "refused"])
        refusals.append(str(stop.value))
    with pytest.raises(PermissionError) as stop:
        make("unwritable", push_to_hub=True, hub_token="hf_reader", hub_model_id="tester/lstm")
    Path("refusals.json").write_text(json.dumps([*refusals, str(stop.value)]))
    for stray in ("lstm/notes.json", "cnn/private/rows.csv"):
        Path(stray).parent.mkdir(parents=True)
        Path(stray).write_text("{}")
    main(["train", *short, "--hub_token", "hf_test", "--output_dir", "lstm"])
    main(["train", *short, "--model_name_or_path", "cnn", "--hub_strategy", "every_save", "--output_dir", "cnn"])
    main(["ulmfit", *short, "--lm_epochs", "1", "--bidirectional", "--output_dir", "ulmfit"])

    tokenizer = AutoTokenizer.from_pretrained("lstm")
    options = {"processing_class": tokenizer, "push_to_hub": True, "save_strategy": "epoch", "epochs": 1}
    options["hub_token"] = "hf_test"
    model = bert(vocab_size=len(tokenizer))
    trainer = fit(
        "bert",
        model,
        weighting=iwfit_hf.WeightingConfig("loss", 0.5),
        eval_dataset=rows(4),
        eval_strategy="epoch",
        **options,
    )
    iwfit_hf.write_report(trainer)
    trainer.push_to_hub()
    main(["train", *short[:-1], "--model_name_or_path", "tester/bert", "--max_steps", "1", "--output_dir", "child"])
    main(["train", *short, "--model_name_or_path", "child", "--max_steps", "1", "--output_dir", "grandchild"])
    searching = make("searched", model_init=lambda: bert(), eval_dataset=rows(4), **options)
    searching.hyperparameter_search(lambda trial: {"seed": trial.suggest_int("seed", 0, 9)}, n_trials=1)
    searching.train()
    searching.push_to_hub()
    fit("resumable", hub_strategy="checkpoint", **options)
    model = AutoModelForCausalLM.from_pretrained("ulmfit/_stages/target")
    options["processing_class"] = AutoTokenizer.from_pretrained("ulmfit")
    fit("lm", model, [row | {"labels": row["input_ids"]} for row in rows()], **options).push_to_hub()
    return outputs(str)


def pull(with_package):
    if with_package:
        import iwfit_hf  # noqa: F401
    else:
        sys.modules["iwfit_hf"] = None  # importing it now fails
    return outputs("tester/{}".format, trust_remote_code=not with_package)


if __name__ == "__main__":
    step = sys.argv[1]
    Path(f"{step}.json").write_text(json.dumps(push() if step == "push" else pull(step == "with_package")))
