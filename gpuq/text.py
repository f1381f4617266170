"""Small pieces of wording that several parts share."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text cannot send commands to a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def split_lists(texts: Iterable[str]) -> list[str]:
    """Splits at commas and spaces. A text made only of those is kept, so that the caller's parser refuses it."""
    return [word for text in texts for word in text.replace(",", " ").split() or [text]]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def sooner_with_limit(job_id: int, options: str | None) -> str:
    """A sentence to append for a waiting job that a --time would start."""
    return f" `gpuq edit {job_id} {options}` starts it now, and stops it after that long." if options else ""


def name_gpus(indices: Iterable[int]) -> str:
    words = [str(index) for index in indices]
    if not words:
        return "no GPU"
    return f"GPU {words[0]}" if len(words) == 1 else f"GPUs {','.join(words)}"
