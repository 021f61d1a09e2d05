"""Text for the terminal."""

import re


def escape_text(text: str) -> str:
    """Escape non-printable characters, so that a name in a bag cannot inject terminal control sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_line(message: str) -> str:
    """Return an error or warning message as one escaped line."""
    return escape_text(re.sub(r"\n[ \n]*", " ", message.strip()))
