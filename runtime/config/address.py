"""A daemon's address, which is the directory that holds its sockets."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from trilane.runtime.errors import InvalidArgumentError

PathLike: TypeAlias = str | os.PathLike[str]

SYSTEM_DIRECTORY = Path("/run/trilane")
_MAX_SOCKET_PATH = 107


@dataclass(frozen=True)
class Address:
    """A directory of sockets. A ``private`` one must belong to this user to be trusted."""

    directory: Path
    private: bool = False

    def __post_init__(self) -> None:
        spare = _MAX_SOCKET_PATH - len(os.fsencode(self.lifeline))
        if spare < 0:
            raise InvalidArgumentError(
                f"the address {self} is {-spare} bytes too long, since the path of a Unix socket "
                f"has at most {_MAX_SOCKET_PATH}. Choose a shorter directory."
            )

    def __str__(self) -> str:
        return str(self.directory)

    @property
    def lifeline(self) -> Path:
        return self.directory / "lifeline"

    @property
    def requests(self) -> Path:
        return self.directory / "requests"

    @property
    def stats(self) -> Path:
        return self.directory / "stats"

    @property
    def lock(self) -> Path:
        return self.directory / "lock"


def runtime_directory() -> Path:
    """Return the parent of a user's own sockets: ``XDG_RUNTIME_DIR``, or else /tmp.

    TMPDIR is not used, since it differs between programs and is often too long for a socket.
    """
    given = Path(os.environ.get("XDG_RUNTIME_DIR") or "/tmp")
    # After `su`, the variable may still name the first user's directory.
    return given if os.path.isdir(given) and given.stat().st_uid == os.geteuid() else Path("/tmp")


def candidates(address: PathLike | None) -> list[Address]:
    """Return the addresses that a client tries, in order."""
    given = address if address is not None else os.environ.get("TRILANE_ADDRESS") or None
    if given is None:
        own = runtime_directory() / f"trilane-{os.geteuid()}"
        return [Address(own, private=True), Address(SYSTEM_DIRECTORY)]
    if not isinstance(given, str | os.PathLike) or not os.fspath(given) or "://" in str(given):
        raise InvalidArgumentError(
            f"address must be the directory of the daemon's sockets, got {given!r}."
        )
    return [Address(Path(os.path.abspath(os.path.expanduser(given))))]


def served_at(address: PathLike | None, group: str | int | None) -> Address:
    """Return a daemon's address: a client's first candidate, or if it is shared the last."""
    return candidates(address)[0 if group is None else -1]
