"""Checks where a job's results will go, before it spends any time."""

from itertools import count
from pathlib import Path

from accelerate.utils import broadcast_object_list
from huggingface_hub import whoami
from transformers import TrainingArguments

from ..history.storage import PRIVATE_FOLDER
from . import results

_MODEL_FILES = (
    "config.json",
    "adapter_config.json",
    "*.safetensors",
    "pytorch_model*.bin",
    "checkpoint-*",
    "_stages/*/*",
)
_RESULT_FILES = ("README.md", results.FILE_NAME, "tokenizer.json", PRIVATE_FOLDER)


def unused_folder() -> str:
    name = next(name for number in count(1) if not Path(name := f"outputs/run-{number}").exists())
    return broadcast_object_list([name])[0]


def check_output(args: TrainingArguments) -> None:
    folder = Path(args.output_dir)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--output_dir {folder} is a file. Name a folder.")
    if args.resume_from_checkpoint:
        # Results are written last. A pushed run has a config in its folder while it is still training.
        foreign = (folder / "config.json").exists() and not any(folder.glob("checkpoint-*"))
        if foreign or (folder / results.FILE_NAME).exists():
            raise ValueError(
                f"--output_dir {folder} already holds a finished model, so there is nothing to resume. To train it "
                "further, pass it as --model_name_or_path with another --output_dir."
            )
        if str(args.resume_from_checkpoint).lower() != "true" and not Path(args.resume_from_checkpoint).is_dir():
            raise ValueError(f'--resume_from_checkpoint {args.resume_from_checkpoint} must be a checkpoint or "true".')
    elif found := next((path for name in _MODEL_FILES for path in folder.glob(name)), None):
        raise ValueError(
            f"--output_dir {folder} already holds a model ({found.relative_to(folder)}). Choose another folder, or "
            "go on with an interrupted run by --resume_from_checkpoint true."
        )
    elif found := next((path for name in (*_RESULT_FILES, "*.py") for path in folder.glob(name)), None):
        raise ValueError(
            f"--output_dir {folder} holds {found.name}, which could be overwritten. Choose another folder."
        )
    if args.push_to_hub:
        try:
            whoami(token=args.hub_token)
        except Exception as error:  # no token, a refused one, or no connection
            raise ValueError(
                f"--push_to_hub needs a working login: run `hf auth login`, or set HF_TOKEN. {error}"
            ) from error
