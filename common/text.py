"""Makes untrusted text safe to print."""


def printable(text: str) -> str:
    """Escapes control characters as `repr` does, so that the text cannot drive a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
