"""The fresh processes of test_hub.py: the Hub's address is read when its client is imported."""

import io
import json
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

TEXTS = ["The soup was cold.", "Their pizza is rather great.", "bland"]
CLASSIFIERS = ["bert", "lstm", "cnn", "ulmfit", "lora"]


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

    short = ["--target", "reviews.csv", "--num_train_epochs", "4", "--learning_rate", "0.01", "--push_to_hub"]
    lstm = ["--model_name_or_path", "lstm", *short]
    refusals = []
    for token in ("hf_expired", "hf_reader"):
        with pytest.raises(SystemExit) as stop:
            main(["train", *lstm, "--hub_token", token, "--hub_model_id", "tester/lstm", "--output_dir", "refused"])
        refusals.append(str(stop.value))
    with pytest.raises(PermissionError) as stop:
        make("unwritable", push_to_hub=True, hub_token="hf_reader", hub_model_id="tester/lstm")
    Path("refusals.json").write_text(json.dumps([*refusals, str(stop.value)]))
    for stray in ("lstm/notes.json", "cnn/private/rows.csv"):
        Path(stray).parent.mkdir(parents=True)
        Path(stray).write_text("{}")
    main(["train", *lstm, "--hub_token", "hf_test", "--output_dir", "lstm"])
    main(["train", *short, "--model_name_or_path", "cnn", "--hub_strategy", "every_save", "--output_dir", "cnn"])
    quickly = ["--no_gradual_unfreezing", "--layerwise_lr_decay", "1", "--per_device_train_batch_size", "16"]
    main(["ulmfit", *short, *quickly, "--lm_epochs", "1", "--bidirectional", "--output_dir", "ulmfit"])

    tokenizer = AutoTokenizer.from_pretrained("lstm")
    options = {"processing_class": tokenizer, "push_to_hub": True, "save_strategy": "epoch", "epochs": 1}
    options["hub_token"] = "hf_test"
    model = bert(vocab_size=len(tokenizer))
    trainer = fit(
        "bert",
        model,
        weighting=iwfit_hf.WeightingConfig("loss", epsilon=0.5),
        eval_dataset=rows(4),
        eval_strategy="epoch",
        **options,
    )
    iwfit_hf.write_report(trainer)
    trainer.push_to_hub()
    main(["train", *short[:-1], "--model_name_or_path", "tester/bert", "--max_steps", "1", "--output_dir", "child"])
    main(["train", *short[:-1], "--model_name_or_path", "child", "--max_steps", "1", "--output_dir", "grandchild"])
    searching = make("searched", model_init=lambda: bert(), eval_dataset=rows(4), **options)
    searching.hyperparameter_search(lambda trial: {"seed": trial.suggest_int("seed", 0, 9)}, n_trials=1)
    searching.train()
    searching.push_to_hub()
    fit("resumable", hub_strategy="checkpoint", **options)
    model = AutoModelForCausalLM.from_pretrained("ulmfit/_stages/target")
    options["processing_class"] = AutoTokenizer.from_pretrained("ulmfit")
    fit("lm", model, [row | {"labels": row["input_ids"]} for row in rows()], **options).push_to_hub()
    Path("said.json").write_text(json.dumps(privacy(["--model_name_or_path", "cnn", *short[:-1]])))
    push_lora(short)
    return outputs(str)


def privacy(flags):
    """What each command prints, or why it stops."""
    import huggingface_hub

    from iwfit_hf.cli import main

    def said(*words):
        with redirect_stdout(io.StringIO()) as printed:
            try:
                main(words)
            except SystemExit as stop:
                print(stop)
        return printed.getvalue()

    train = ["train", *flags, "--push_to_hub", "--output_dir"]
    huggingface_hub.create_repo("open")
    found = {
        "public by default": said(*train, "open"),
        "public, but asked for private": said(*train, "open", "--hub_private_repo", "true"),
        "taken": said(*train, "second/cnn"),
        "bad name": said(*train, "my model"),
        "useless": said(*train, "useless", "--learning_rate", "1e-9", "--class_weights", "0", "0", "1"),
        "useless again": said("push", "useless"),
        "unfinished": said("push", "nowhere"),
        "private": said("push", "lstm", "--hub_model_id", "later"),
        "public": said("push", "cnn", "--hub_model_id", "shared", "--hub_private_repo", "false"),
    }
    main(["report", "cnn"])
    Path("cnn/private/rows.csv").unlink()
    huggingface_hub.upload_folder(repo_id="tester/by_hand", folder_path="cnn")
    return found


def push_lora(flags):
    import peft

    from iwfit_hf import TransferJob

    source = ["--source", "gadgets.csv", "--max_source_samples", "100", "--source_epochs", "1"]
    job = TransferJob.from_command_line([*flags, *source, "--model_name_or_path", "lstm", "--output_dir", "lora"])
    job.pretrain()
    job.pretrain = lambda: None
    job.model = peft.get_peft_model(
        job.model, peft.LoraConfig(target_modules=["dense"], modules_to_save=["embedding"])
    )
    job.run()


def pull(with_package):
    if with_package:
        import iwfit_hf  # noqa: F401
    else:
        sys.modules["iwfit_hf"] = None  # importing it now fails
        from huggingface_hub import ModelCard

        with redirect_stdout(io.StringIO()) as printed:
            exec(re.search(r"(?s)```python\n(.*?)```", ModelCard.load("tester/later").text)[1], {})
        Path("snippet.txt").write_text(printed.getvalue())
    return outputs("tester/{}".format, trust_remote_code=not with_package)


if __name__ == "__main__":
    step = sys.argv[1]
    Path(f"{step}.json").write_text(json.dumps(push() if step == "push" else pull(step == "with_package")))
