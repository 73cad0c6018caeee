"""Describes all that decides a job's result. A resume is checked against it, and a compared run is named by it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..history.storage import history_path
from ..utils.messages import InputError
from .flags import JobSettings
from .settings import AUTO, Settings, default_flags

# The flags that change no result. `finetuning` has its effect through other flags.
_NO_EFFECT = re.compile(
    r"output_dir|resume_from_checkpoint|disable_tqdm|report_to|run_name|use_cpu|finetuning|local_rank|ddp_timeout|"
    r"push_to_hub|hub_.*|log_.*|logging_.*|save_(strategy|steps|total_limit)|enable_jit_checkpoint|"
    r"dataloader_(pin_memory|num_workers)|per_device_eval_batch_size"
)
_PATHS = ("source", "target", "validation_file", "test_file", "general", "model_name_or_path", "word_vectors")


def file_digests(path: Path, pattern: str) -> dict[str, str]:
    """Return the SHA-256 of each file, by its name within the folder. If `path` is itself a file, its name is "."."""
    digests = {}
    files = sorted(path.glob(pattern)) if path.is_dir() else [path]
    for file in files:
        name = file.relative_to(path)
        if file.is_file() and not any(part.startswith((".", "~", "_iwfit")) for part in name.parts):
            try:
                with file.open("rb") as stream:
                    digests[name.as_posix()] = hashlib.file_digest(stream, "sha256").hexdigest()
            except PermissionError:
                raise InputError(f"{file} may not be read. Check its permissions.") from None
    return digests


def content_digest(digests: dict[str, str]) -> str:
    """Combine `file_digests` into one short digest."""
    content = b"".join(name.encode() + bytes.fromhex(digest) for name, digest in digests.items())
    return hashlib.sha256(content).hexdigest()[:12]


def _show(value: Any) -> str:
    return "its default" if value is None else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Description:
    """The flags that have an effect on a job's result, and the content of the files that they name."""

    settings: dict[str, Any]  # a path is replaced by "NAME (DIGEST)", so that a file may move
    files: dict[str, dict[str, str]]  # the `file_digests` behind each flag that names a file or a folder

    def without_defaults(self, job_class: type[JobSettings]) -> dict[str, Any]:
        """Return the settings that differ from their dataclasses' defaults, so that a new flag changes nothing."""
        defaults = default_flags(job_class)
        return {name: value for name, value in self.settings.items() if value not in (None, defaults.get(name))}

    def changes_since(self, earlier: "Description", job_class: type[JobSettings]) -> Iterator[str]:
        """Yield each difference in words. A flag that either side lacks, as after an upgrade, has its default."""
        old = earlier.without_defaults(job_class)
        new = self.without_defaults(job_class)
        for name in sorted(old.keys() | new.keys()):
            if name in self.files and name in earlier.files:
                for file in sorted({file for file, _ in self.files[name].items() ^ earlier.files[name].items()}):
                    shown = new[name].rpartition(" (")[0] if file == "." else file
                    yield f"the file {shown} of --{name} differs"
            elif new.get(name) not in (old.get(name), AUTO) and not _NO_EFFECT.fullmatch(name):
                yield f"--{name} was {_show(old.get(name))} and is now {_show(new.get(name))}"


def describe(settings: Settings, digests: Callable[[Path, str], dict[str, str]] = file_digests) -> Description:
    """Describe a job. `digests` may be a cached `file_digests`."""
    files = {}
    flags = {name: value for name, value in sorted(settings.flags.items()) if not _NO_EFFECT.fullmatch(name)}
    for name in filter(flags.get, _PATHS):
        path = Path(flags[name]).expanduser().resolve()
        is_model = name == "model_name_or_path" or (name == "general" and (path / "config.json").exists())
        if path.exists() and not (is_model and flags[name] in ("lstm", "cnn", AUTO)):
            files[name] = digests(path, "*" if is_model else "**/*")
            flags[name] = f"{path.name} ({content_digest(files[name])})"
    if flags.get("weights_from"):
        run = Path(flags["weights_from"]).expanduser()
        if history_path(run).exists():
            flags["weights_from"] = f"{run.resolve().name} ({content_digest(digests(history_path(run), '*'))})"
    if flags.get("corrections"):
        tables = [Path(name).expanduser() for name in flags["corrections"]]
        flags["corrections"] = [f"{table.name} ({content_digest(digests(table, '*'))})" for table in tables]
    return Description(flags, files)
