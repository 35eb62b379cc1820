"""Users' text on a terminal."""


def printable(text: str) -> str:
    """One line that cannot move the cursor or change colours: control characters are spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
