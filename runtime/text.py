"""Names come from apps and from model files, and must stay text wherever they are written."""


def encodable(text: str) -> str:
    """Text for a message, even if it came from a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def plain(text: object) -> str:
    """One line that can neither drive a terminal nor forge an entry of a log."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
