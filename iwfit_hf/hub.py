"""Keeps tokens, histories and strangers' files out of what Trainer uploads, and checks write access."""

import glob
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub.errors import HfHubHTTPError
from transformers.utils import hf_api

from .history.storage import PRIVATE_FOLDER
from .swapping import replaced


class UnsavedToken(str):
    """Is pickled as None. Trainer pickles its arguments into training_args.bin, and uploads that file."""

    def __reduce__(self) -> tuple:
        return type(None), ()

    def __deepcopy__(self, _: dict) -> "UnsavedToken":
        return self


def require_write_access(repo: str, token: str | None) -> None:
    """Creating a repository that exists succeeds for anyone who may read it."""
    try:
        hf_api().auth_check(repo, token=token, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):  # any other answer says nothing about access
            raise PermissionError(
                f"This login may not write to {repo}. Use a token with write access (`hf auth login`), or another "
                "hub_model_id."
            ) from error


def model_files(model: Any, tokenizer: Any) -> list[str]:
    """Patterns for what Trainer writes when it saves that model, and for its card and TensorBoard's logs."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, state_dict={})
        tokenizer.save_pretrained(folder)
        names = list(map(glob.escape, os.listdir(folder)))
    weights = ["model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"]
    adapter = ["adapter_model.safetensors", "adapter_config.json"]
    return [*names, *weights, *adapter, "training_args.bin", "README.md", "runs/*events.out.tfevents.*"]


@contextmanager
def filtered_uploads(folder: str, only: list[str] | None) -> Iterator[None]:
    """Trainer's own patterns are fixed, and miss the folders of a search's trials."""
    upload = hf_api().upload_folder

    def filtered(**options: Any) -> Any:
        if options["folder_path"] == folder:
            hidden = [*options.get("ignore_patterns", []), f"*/{PRIVATE_FOLDER}/*", "*/checkpoint-*/*"]
            options |= {"ignore_patterns": hidden, "allow_patterns": only}
        return upload(**options)

    with replaced(hf_api(), upload_folder=filtered):
        yield
