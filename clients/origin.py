"""Telling, after a fork, which of a client's objects belong to the parent process."""

from __future__ import annotations

from trilane.runtime.errors import UnavailableError


class Origin:
    """Stands for a client in one process. What a child cannot inherit keeps the one it began in."""

    forked = False
    """Whether this is a child of that process."""

    def check(self, what: str) -> None:
        if self.forked:
            raise inherited(what)


def inherited(what: str) -> UnavailableError:
    return UnavailableError(
        f"this {what} was inherited through fork, and belongs to the parent process. "
        "Make another in the child, where the client and its models still work."
    )
