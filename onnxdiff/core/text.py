"""Small functions that put things into words."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """One line that cannot move the cursor or change colours: control characters are spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def sentence(text: str) -> str:
    """Start with a capital, unless the first word is `torch`, which is a name."""
    return text if text.startswith("torch") else text[0].upper() + text[1:]


def cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def listed(names: Sequence[object], most: int = 6, separator: str = ", ") -> str:
    return separator.join(map(str, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
