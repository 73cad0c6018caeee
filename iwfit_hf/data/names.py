"""Column names, whatever their case and spacing, and the ones that commonly hold texts and labels."""

from collections.abc import Container

TEXT_NAMES = {
    *("text", "texts", "review", "reviews", "reviewtext", "reviewbody", "sentence", "content", "body", "comment"),
    *("commenttext", "tweet", "message", "question", "document", "description", "feedback", "utterance"),
}
LABEL_NAMES = {
    *("label", "labels", "class", "category", "rating", "stars", "starrating", "sentiment", "overall", "score"),
    *("target", "liked", "polarity", "intent", "topic"),
}


def plain_name(name: object) -> str:
    return "".join(filter(str.isalnum, str(name).casefold()))


def unique_name(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
