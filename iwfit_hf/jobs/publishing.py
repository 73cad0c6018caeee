"""A job's dealings with the Hub."""

from pathlib import Path
from typing import Any

from transformers import Trainer, TrainingArguments
from transformers.utils import hf_api

from ..files import versioned_json
from ..hub import require_write_access
from .folder import RESULTS
from .results import FORMAT_VERSION


def check_access(args: TrainingArguments) -> None:
    """Trainer would do so only after the earlier stages."""
    name = args.hub_model_id or Path(args.output_dir).absolute().name
    try:
        hf_api().whoami()
        repo = hf_api().create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id
    except Exception as error:  # no token, a refused one, or no connection
        raise ValueError(
            f"--push_to_hub needs a login with write access to {name}: run `hf auth login`, or set HF_TOKEN. {error}"
        ) from error
    require_write_access(repo, None)
    if args.hub_revision and not hf_api().revision_exists(repo, args.hub_revision):
        raise ValueError(f"{repo} has no branch {args.hub_revision}. Create it, or leave out --hub_revision.")


def push(trainer: Trainer, results: dict[str, Any]) -> None:
    """The results go up from memory: on disk they would mark the job as finished, though the upload may fail."""
    trainer.push_to_hub()
    if trainer.is_world_process_zero():
        hf_api().upload_file(
            path_or_fileobj=versioned_json(results, FORMAT_VERSION).encode(),
            path_in_repo=RESULTS,
            repo_id=trainer.hub_model_id,
            revision=trainer.args.hub_revision,
        )
