"""Running each stream of a load in its own process, so that none waits for another's GIL."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator, MutableSequence, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from trilane.cli.connecting import find_model, use_installed
from trilane.cli.inputs import given_or_random, parse_inputs
from trilane.cli.mix_file import Plan
from trilane.clients.loadgen.driver import Driver, Tally
from trilane.clients.loadgen.mix import Stream
from trilane.clients.sync.client import Client, InternalModel, Model
from trilane.clients.transport.endpoint import connect
from trilane.runtime.config.files import blaming, relative_to_file
from trilane.runtime.constraints import Overrides
from trilane.runtime.errors import InvalidArgumentError, OperationFailedError, TrilaneError
from trilane.runtime.system import linux

_SPAWN = multiprocessing.get_context("spawn")
_HEAD_START_S = 0.05
_SLICE_S = 0.0001


class Streams:
    """The streams' processes. ``counts`` shows how many requests of each stream have ended."""

    def __init__(self, pipes: Sequence[Connection], counts: Sequence[int]) -> None:
        self._pipes, self.counts = pipes, counts
        self.devices: list[str] = self._receive_all()

    def start(self) -> float:
        """Tell every stream to start at the same moment, and return that moment."""
        start = time.monotonic() + _HEAD_START_S
        for pipe in self._pipes:
            pipe.send(start)
        return start

    def have_ended(self, within_s: float) -> bool:
        return all(pipe.poll(within_s) for pipe in self._pipes)

    def tallies(self) -> list[Tally]:
        return self._receive_all()

    def _receive_all(self) -> list[Any]:
        """Return the next message of each process, or raise the error that one sent instead."""
        answers = []
        for pipe in self._pipes:
            try:
                answers.append(pipe.recv())
            except EOFError:
                raise OperationFailedError("the process of a stream has died.") from None
            if isinstance(answers[-1], TrilaneError):
                raise answers[-1]
        return answers


@contextlib.contextmanager
def start_processes(address: str, plan: Plan) -> Iterator[Streams]:
    """Start a process for each stream, and enter the block once each has loaded its model."""
    counts, pipes = _SPAWN.RawArray("q", len(plan.streams)), []
    with contextlib.ExitStack() as stack:
        for number in range(len(plan.streams)):
            near, far = _SPAWN.Pipe()
            process = _SPAWN.Process(target=_serve, args=(address, plan, number, counts, far))
            process.start()
            far.close()
            pipes.append(stack.enter_context(near))
            stack.callback(process.join)
            stack.callback(process.kill)
        yield Streams(pipes, counts)


def _serve(
    address: str, plan: Plan, number: int, counts: MutableSequence[int], pipe: Connection
) -> None:
    """Run one stream, in its own process, and send back its tally or its error."""
    linux.die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    linux.request_slice(_SLICE_S)
    stream = plan.streams[number]
    try:
        with (
            blaming(plan.file, plan.file and f"stream {stream.name!r}"),
            Client(connect(address, stream.name), InternalModel) as client,
        ):
            path = relative_to_file(plan.file, stream.model) if plan.file else stream.model
            model = _load(client, stream, path, plan.file)
            with blaming("bad setting 'inputs'" if plan.file else None):
                inputs = given_or_random(
                    model, stream.inputs | parse_inputs(model, plan.input_flags), path
                )
            assert isinstance(model, InternalModel)
            driver = Driver(model, inputs, partial(counts.__setitem__, number))
            ready = partial(_await_start, pipe, model.device)
            tally = driver.run(stream, plan.seconds, (plan.seed, number), ready, client.close)
        pipe.send(tally)
    except TrilaneError as error:
        pipe.send(error)


def _await_start(pipe: Connection, device: str) -> float:
    """Report the device on which the model is ready, and wait for the time to start at."""
    pipe.send(device)
    return float(pipe.recv())


def _load(client: Client, stream: Stream, path: str, file: str | None) -> Model:
    constraints = Overrides(
        priority=stream.priority, timeout_ms=stream.timeout_ms, notimode=stream.notimode
    )
    options = stream.signature, stream.max_cores, stream.max_batch
    if file and not os.path.lexists(path):
        if stream.model not in client.stats()["installed"]:
            raise InvalidArgumentError(
                f"bad setting 'model': {path!r} does not exist. Give a path from this file's "
                "folder, or the name of a model that the daemon has installed."
            )
        return use_installed(client, stream.model, *options, **constraints)
    return find_model(client, path, stream.device, *options, **constraints)
