"""All that decides a job's result. A resume must have the same, and a compared run is named by it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .settings import Settings, defaults

_NO_EFFECT = {
    *("output_dir", "resume_from_checkpoint", "disable_tqdm", "report_to", "run_name", "log_level", "hub_strategy"),
    *("logging_strategy", "logging_steps", "save_strategy", "save_steps", "save_total_limit", "hub_token", "use_cpu"),
    *("dataloader_pin_memory", "dataloader_num_workers"),
    "finetuning",  # which has its effect through other flags
}
# These have none either, but the names of stored runs hold them.
_FREE_ON_RESUMING = (
    "push_to_hub",
    "hub_",
    "log_",
    "logging_",
    "enable_jit",
    "per_device_eval",
    "ddp_timeout",
    "local_",
)
_PATHS = ("source", "target", "general", "model_name_or_path", "word_vectors")


def file_digests(path: Path, pattern: str) -> dict[str, str]:
    """By each file's name within the folder. A single file's name is a dot."""
    found = {}
    for file in sorted(path.glob(pattern)) if path.is_dir() else [path]:
        name = file.relative_to(path)
        if file.is_file() and not any(part.startswith((".", "~", "_iwfit")) for part in name.parts):
            with file.open("rb") as stream:
                found[name.as_posix()] = hashlib.file_digest(stream, "sha256").hexdigest()
    return found


def content_digest(files: dict[str, str]) -> str:
    return hashlib.sha256(b"".join(name.encode() + bytes.fromhex(one) for name, one in files.items())).hexdigest()[:12]


@dataclass(frozen=True)
class Description:
    settings: dict[str, Any]  # a file is known by its name and content, and not by its place
    files: dict[str, dict[str, str]]  # the digests behind each flag that names a file or a folder

    def changes_since(self, earlier: "Description") -> Iterator[str]:
        def shown(value: Any) -> str:
            return "its default" if value is None else json.dumps(value, ensure_ascii=False)

        for name in sorted(self.settings.keys() | earlier.settings.keys()):
            was, now = earlier.settings.get(name), self.settings.get(name)
            if name in self.files and name in earlier.files:
                for file in sorted({file for file, _ in self.files[name].items() ^ earlier.files[name].items()}):
                    yield f"the file {now.rpartition(' (')[0] if now and file == '.' else file} of --{name} differs"
            elif was != now and not name.startswith(_FREE_ON_RESUMING):
                yield f"--{name} was {shown(was)} and is now {shown(now)}"


def describe(settings: Settings, digests: Callable[[Path, str], dict[str, str]] = file_digests) -> Description:
    """Flags at their defaults are left out, so that a description stays the same when a release adds one."""
    usual, files = defaults(type(settings.own)), {}
    found = {
        name: value
        for name, value in sorted(settings.flags.items())
        if name not in _NO_EFFECT and value is not None and value != usual.get(name)
    }
    for name in found.keys() & _PATHS:
        path = Path(found[name]).expanduser().resolve()
        is_model = name == "model_name_or_path" or (name == "general" and (path / "config.json").exists())
        if path.exists() and not (is_model and found[name] in ("lstm", "cnn")):
            files[name] = digests(path, "*" if is_model else "**/*")
            found[name] = f"{path.name} ({content_digest(files[name])})"
    if tables := [Path(name).expanduser() for name in found.get("corrections", [])]:
        found["corrections"] = [f"{one.name} ({content_digest(digests(one, '*'))})" for one in tables]
    return Description(found, files)
