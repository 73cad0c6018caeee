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
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import iwfit_hf
    from iwfit_hf.cli import main

    from tests.tiny import bert, fit, rows

    short = ["--target", "reviews.csv", "--num_train_epochs", "1", "--push_to_hub"]
    try:
        main(["train", *short, "--hub_token", "hf_expired", "--output_dir", "refused"])
    except SystemExit as stop:
        Path("refusal.txt").write_text(str(stop))
    main(["train", *short, "--hub_token", "hf_test", "--output_dir", "lstm"])
    main(["train", *short, "--model_name_or_path", "cnn", "--hub_strategy", "every_save", "--output_dir", "cnn"])
    main(["ulmfit", *short, "--lm_epochs", "1", "--bidirectional", "--output_dir", "ulmfit"])

    tokenizer = AutoTokenizer.from_pretrained("lstm")
    options = {"processing_class": tokenizer, "push_to_hub": True, "save_strategy": "epoch", "epochs": 1}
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
