"""A daemon's options. The command line and ``embedded`` both take exactly these."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta

from trilane.runtime.errors import InvalidArgumentError

MIB = 2**20


def _limit(description: str, most: int = 2**31) -> Meta:
    return Meta(ge=1, le=most, description=description)


def _text(description: str, metavar: str) -> Meta:
    return Meta(description=description, extra={"metavar": metavar})


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    address: Annotated[str | None, _text("directory of the sockets", "DIR")] = None
    cores: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="how many cores to use (default: all that affinity and quota allow)"),
    ] = None
    cpus: Annotated[
        str | tuple[int, ...] | None, _text("which cores to use, such as 0,2-3", "LIST")
    ] = None
    low_yields: Annotated[
        bool, Meta(description="LOW work gives way to every other program on the machine")
    ] = True
    max_requests: Annotated[int, _limit("open requests of each priority, in total")] = 16384
    max_client_requests: Annotated[
        int, _limit("open requests of each priority, per client", most=16384)
    ] = 1024
    max_clients: Annotated[int, _limit("connected clients")] = 512
    max_client_models: Annotated[int, _limit("loaded models per client")] = 128
    max_client_buffers: Annotated[int, _limit("segments of shared memory per client")] = 1024
    max_client_memory_mb: Annotated[int, _limit("MiB of shared memory per client")] = 4096
    max_model_mb: Annotated[int, _limit("MiB of one model, with its external data")] = 4096
    drain_ms: Annotated[
        int, Meta(ge=0, le=2**31, description="how long open requests may finish after SIGTERM")
    ] = 5000

    def __post_init__(self) -> None:
        if self.cores is not None and self.cpus is not None:
            raise ValueError("give cores or cpus, not both")


def parse_settings(given: Mapping[str, object]) -> Settings:
    names = Settings.__struct_fields__
    for key in given.keys() - set(names):
        close = difflib.get_close_matches(key, names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The settings are {', '.join(names)}."
        raise InvalidArgumentError(f"unknown setting {key!r}. {hint}")
    plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}
    try:
        return msgspec.convert(plain, Settings)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).replace("`", "").partition(" - at $.")
        subject = f"setting {where!r}" if where else "settings"
        raise InvalidArgumentError(f"bad {subject}: {problem[0].lower()}{problem[1:]}.") from None
