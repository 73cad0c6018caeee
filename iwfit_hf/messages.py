"""Wording and output shared by errors, warnings and commands."""

import difflib
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


def suggestion(wrong: object, choices: Iterable[object]) -> str:
    """' Did you mean ...?' where one of the choices is close, else nothing."""
    close = difflib.get_close_matches(str(wrong), [str(choice) for choice in choices], n=1)
    return f' Did you mean "{close[0]}"?' if close else ""


def listing(names: Iterable[object], most: int = 20) -> str:
    shown = [str(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=2)


def plain_warnings() -> None:
    """A command's warnings name no file and line."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


def refuse_newer_format(path: os.PathLike, version: int, known: int) -> None:
    if version > known:
        raise ValueError(f"{path} has format version {version}; this code reads up to {known}. Upgrade it.")


def say(message: str) -> None:
    """Tell the user, once however many processes there are."""
    if os.environ.get("RANK", "0") == "0":
        print(message, flush=True)


@contextmanager
def plain_errors() -> Iterator[None]:
    """End a command with the message alone, where the cause is in its input or a missing package."""
    try:
        yield
    except (ValueError, OSError, ImportError) as error:
        if os.environ.get("IWFIT_TRACEBACK"):
            raise
        raise SystemExit(f"error: {error}") from None
