"""A compiler process: one model file in, one frozen image out."""

from __future__ import annotations

import resource

from trilane.runtime import memory
from trilane.runtime.channel import Channel, encode
from trilane.runtime.errors import (
    InvalidModelError,
    NotSupportedError,
    ResourceExhaustedError,
    TrilaneError,
)
from trilane.runtime.memory import Fd
from trilane.runtime.protocol import Failure
from trilane.runtime.tensors import DTYPE_NAMES, Signature, to_wire
from trilane.runtime.worker_protocol import Command, Compile, Compiled, NotCompiled
from trilane.workers.backends.base import MissingSidecarsError, ModelSource
from trilane.workers.backends.registry import find_backend
from trilane.workers.failures import failure_of
from trilane.workers.wishes import grant

# Whatever a parser makes of a damaged file, it ends.
MAX_CPU_SECONDS = 600
BASE_BYTES, BYTES_PER_MODEL_BYTE = 2 * 2**30, 16


def compile_one(broker: Channel[Command]) -> None:
    order, source = broker.receive()
    assert isinstance(order, Compile) and source is not None
    _limit(resource.RLIMIT_CPU, MAX_CPU_SECONDS)
    _limit(resource.RLIMIT_DATA, BASE_BYTES + BYTES_PER_MODEL_BYTE * memory.sealed_size(source))
    reply, image = _compile(order, source)
    try:
        packet = encode(reply)
    except TrilaneError as error:
        packet, image = encode(NotCompiled(Failure.of(error))), None
    broker.send_packet(packet, image)


def _limit(kind: int, amount: int) -> None:
    present, most = resource.getrlimit(kind)
    if present == resource.RLIM_INFINITY or present > amount:
        resource.setrlimit(kind, (amount, most))


def _compile(order: Compile, source: Fd) -> tuple[Compiled | NotCompiled, Fd | None]:
    try:
        device, backend = find_backend(order.device)
        image = memory.create("image")
        with memory.writer(image) as file:
            model = ModelSource.unpack(source, order.size, order.sidecars, order.max_nesting)
            signature = backend.compile(model, file)
        memory.freeze(image)
        _check(signature, order.max_tensors)
        return _describe(device, signature, order), image
    except MissingSidecarsError as missing:
        error = InvalidModelError(
            f"its weights are in other files, such as {missing.names[0]!r}. "
            "Load it by its path, with those files beside it."
        )
        return NotCompiled(Failure.of(error), missing.names), None
    except Exception as error:
        return NotCompiled(failure_of(error)), None


def _describe(device: str, signature: Signature, order: Compile) -> Compiled:
    granted = (
        *grant("input", signature.inputs, order.input_wishes),
        *grant("output", signature.outputs, order.output_wishes),
    )
    inputs, own_inputs, outputs, own_outputs = (tuple(map(to_wire, specs)) for specs in granted)
    own = own_inputs, own_outputs
    return Compiled(device, inputs, outputs, None if own == (inputs, outputs) else own)


def _check(signature: Signature, max_tensors: int) -> None:
    for side, specs in zip(signature._fields, signature, strict=True):
        if len(specs) > max_tensors:
            raise ResourceExhaustedError(
                f"it has {len(specs)} {side}, over the daemon's max_tensors of {max_tensors}."
            )
        for spec in specs:
            if spec.dtype not in DTYPE_NAMES:
                raise NotSupportedError(f"{spec.name!r} has the unsupported type {spec.dtype}.")
