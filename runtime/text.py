"""Making names from clients and model files safe to send and to print."""


def encodable(text: str) -> str:
    """Escape whatever UTF-8 cannot encode, such as the stray bytes of a file's name."""
    return text.encode(errors="backslashreplace").decode()


def plain(text: object) -> str:
    """Escape what is not printable, so the text cannot drive a terminal or forge a log entry."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
