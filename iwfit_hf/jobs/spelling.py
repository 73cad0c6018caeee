"""Flags whose values are mappings."""

import json
from typing import Any


def pairs(words: list[str] | None, flag: str) -> dict[str, str]:
    """`a=b c=d`, `a=b,c=d` or a JSON object."""
    if words and words[0].lstrip().startswith("{"):
        try:
            return {key: str(value) for key, value in json.loads(" ".join(words)).items()}
        except json.JSONDecodeError as error:
            raise ValueError(f"{flag} is not valid JSON ({error}). Pairs such as a=b c=d work too.") from None
    parts = [part for word in words or [] for part in (word.split(",") if word.count("=") > 1 else [word])]
    if wrong := [part for part in parts if "=" not in part]:
        raise ValueError(f"{flag} {wrong[0]} is no pair. Write pairs as a=b c=d.")
    return dict(part.rsplit("=", 1) for part in parts)


def class_weights(words: list[str] | None) -> Any:
    if words is None or words == ["balanced"]:
        return words and "balanced"
    try:
        if "=" in words[0] or words[0].startswith("{"):
            return {label: float(weight) for label, weight in pairs(words, "--class_weights").items()}
        return [float(weight) for weight in " ".join(words).strip("[]").replace(",", " ").split()]
    except ValueError:
        raise ValueError(
            f"--class_weights {' '.join(words)} must be balanced, LABEL=WEIGHT pairs, or numbers."
        ) from None
