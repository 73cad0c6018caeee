"""Sends a job's model to the Hub."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import hf_api

from ..hub import job_card
from ..hub import upload as hub
from ..utils.files import versioned_json
from ..utils.messages import InputError
from . import backbones
from .folder import RESULTS, is_finished
from .results import FORMAT_VERSION, read_results, why_useless
from .settings import flag


@dataclass(frozen=True)
class HubSettings:
    """The flags of `iwfit push`. A job passes its `TrainingArguments` instead, which have the same `hub_` fields."""

    hub_model_id: str | None = flag("the repository; by default the folder's name")
    hub_private_repo: bool | None = flag("false makes it public; by default a vocabulary of your words stays private")
    hub_revision: str | None = flag("a branch")
    hub_token: str | None = flag("by default that of `hf auth login`")
    trust_remote_code: bool = flag("let the folder's model run its own code", False)


def open_repo(settings: HubSettings, folder: str, tokenizer: PreTrainedTokenizerBase, resuming: bool = False) -> str:
    """Create the repository if need be, check that the model may go there, and return its full name."""
    name = settings.hub_model_id or Path(folder).absolute().name
    private = hub.wants_private(settings.hub_private_repo, tokenizer)
    try:
        validate_repo_id(name)
        hf_api().whoami()
        repo = hf_api().create_repo(name, private=private, exist_ok=True).repo_id
    except HFValidationError as error:
        raise InputError(f"{name!r} cannot name a repository. Choose one with --hub_model_id. {error}") from error
    except Exception as error:  # no token, a refused one, or no connection
        raise InputError(
            f"Pushing needs a login with write access to {name}: run `hf auth login`, or set HF_TOKEN. {error}"
        ) from error
    hub.check_repo(repo, None, private)
    if settings.hub_revision and not hf_api().revision_exists(repo, settings.hub_revision):
        raise InputError(f"{repo} has no branch {settings.hub_revision}. Create it, or leave out --hub_revision.")
    if not settings.hub_model_id and not resuming and hf_api().file_exists(repo, "config.json"):
        raise InputError(f"{repo} already holds a model. Name another repository with --hub_model_id, or this one.")
    return repo


def upload(
    folder: Path,
    repo: str,
    revision: str | None,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    results: Mapping[str, Any],
) -> None:
    """Upload the model's files. The results go from memory, since on disk they would mark the job as finished."""
    job_card.set_model_name(folder, repo)
    content = versioned_json(dict(results), FORMAT_VERSION).encode()
    files = hub.model_files(model, tokenizer)
    try:
        # An adapter that was pushed during training would be loaded in place of the merged model.
        hf_api().upload_folder(
            repo_id=repo, folder_path=folder, revision=revision, allow_patterns=files, delete_patterns="adapter_*"
        )
        hf_api().upload_file(path_or_fileobj=content, path_in_repo=RESULTS, repo_id=repo, revision=revision)
    except OSError as error:  # which includes the Hub's refusals
        raise InputError(
            f"The upload to {repo} failed ({error}). Repeat the command, for a job with --resume_from_checkpoint true."
        ) from error
    hub.print_upload_location(repo, None)


def require_useful(results: Mapping[str, Any], folder: Path) -> None:
    reason = why_useless(results)
    if reason:
        raise InputError(f"{reason}, so it is not pushed. It is in {folder}. Train longer, or on more rows.")


def push(folder: str, settings: HubSettings) -> None:
    """Upload the finished job in the folder, for `iwfit push`."""
    if not is_finished(folder):
        raise InputError(f"{folder} holds no finished job. Name the --output_dir of one, or resume it first.")
    results = read_results(Path(folder))
    require_useful(results, Path(folder))
    tokenizer = backbones.load_saved_tokenizer(folder, settings.trust_remote_code)
    model = backbones.load_classifier(folder, tokenizer, settings.trust_remote_code)
    upload(Path(folder), open_repo(settings, folder, tokenizer), settings.hub_revision, model, tokenizer, results)
