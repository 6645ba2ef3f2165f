"""The load that ``trilane loadgen`` is to make, from a mix file or from flags."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from trilane.clients.loadgen.mix import MAX_ARRIVALS, Mix, Stream
from trilane.clients.loadgen.summary import Check, parse_check
from trilane.runtime.config import validation
from trilane.runtime.config.files import blaming, read_toml, relative_to_file
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.model_files import name_of


class Plan(NamedTuple):
    """A checked load. ``file`` is the mix file, if any, and ``input_flags`` each ``--input``."""

    streams: list[Stream]
    seconds: float
    seed: int
    checks: list[Check]
    file: str | None
    input_flags: list[str]


def plan_from(arguments: argparse.Namespace) -> Plan:
    """Read the mix file, or make one stream of the flags. ``--seconds`` and ``--seed`` win."""
    flags = {key: value for key, value in vars(arguments).items() if value is not None}
    own = {key: flags[key] for key in flags.keys() & {*Stream.__struct_fields__, "input"}}
    file = arguments.model if arguments.model.lower().endswith(".toml") else None
    if file and len(own) > 1:
        flag = min(own.keys() - {"model"}).replace("_", "-")
        raise InvalidArgumentError(f"--{flag} is for one model. In a mix, each stream has its own.")
    with blaming(file):
        given: dict[str, object] = {"stream": [{k: v for k, v in own.items() if k != "input"}]}
        if file:
            given = validation.respell(read_toml(file), {"streams": "stream"})
        if isinstance(given.get("stream"), dict):
            raise InvalidArgumentError("each stream starts with [[stream]], in double brackets.")
        mix = validation.convert(
            given | {key: flags[key] for key in flags.keys() & {"seconds", "seed"}}, Mix
        )
        streams = [
            _stream(fields, number, file, mix.seconds)
            for number, fields in enumerate(mix.stream, 1)
        ]
        names = [stream.name for stream in streams]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InvalidArgumentError(
                f"two streams are called {twice!r}. Give each its own 'name'."
            )
        checks = [
            parse_check(t, names)
            for t in ([mix.checks] if isinstance(mix.checks, str) else mix.checks)
        ]
    checks += [parse_check(text, names) for text in arguments.checks]
    return Plan(streams, mix.seconds, mix.seed, checks, file, flags.get("input", []))


def _stream(fields: dict[str, Any], number: int, file: str | None, seconds: float) -> Stream:
    """Check one stream, give it a name, and resolve the paths of its inputs."""
    with blaming(file and f"stream {fields.get('name', number)!r}"):
        fields = validation.respell(fields, {"input": "inputs"})
        stream = validation.convert(fields, Stream)
        if (stream.rate or 0) * seconds > MAX_ARRIVALS:
            raise InvalidArgumentError(
                f"'rate' times 'seconds' is over the limit of {MAX_ARRIVALS:,}."
            )
    stream.name = stream.name or name_of(Path(stream.model))
    if file:
        stream.inputs = {
            k: relative_to_file(file, v) if isinstance(v, str) else v
            for k, v in stream.inputs.items()
        }
    return stream
