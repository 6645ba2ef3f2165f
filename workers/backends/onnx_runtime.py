"""The backend "onnxruntime". The compiler optimises the graph; workers use its weights in place.

The image is that of ``onnx_image``, then a byte of the flags ``_OPTIMISED`` and ``_UNPACKED``.
"""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from trilane.runtime.errors import (
    InvalidDataError,
    NotSupportedError,
    ResourceExhaustedError,
    TrilaneError,
)
from trilane.runtime.reports import Performance, Timing
from trilane.runtime.system import pages, shm
from trilane.runtime.tensors import DTYPES, Array, Signature, TensorSpec
from trilane.workers.backends import onnx_image
from trilane.workers.backends.base import Backend, Checkpoint, Executable
from trilane.workers.backends.core import common_signature
from trilane.workers.backends.signatures import agreed_signature
from trilane.workers.backends.source import MissingSidecarsError, ModelSource
from trilane.workers.compute.importers.refusals import UnsupportedNodesError
from trilane.workers.compute.limits import MAX_RUN_BYTES

if TYPE_CHECKING:
    from onnx import ModelProto

_LARGEST_OPTIMISED_BYTES = 2**30  # The engine saves a graph as one protobuf, of 2 GiB at most.
_OPTIMISED, _UNPACKED = 1, 2
_CHECKED = "trilane-checked-weights"
"""The name of the weights that the engine has seen, among the model's own external files."""
_BLOCK_BYTES = 4 * 2**20
_TYPES = {"float": "float32", "double": "float64"}
_PREAMBLE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ (.*?\) (const )?)?")
# This is the ONNX model y = x. A worker cannot build it, since it does not import onnx.
_IDENTITY = bytes.fromhex(
    "08083a370a100a017812017922084964656e746974791201745a0f0a0178120a0a08"
    "080112040a020801620f0a0179120a0a08080112040a02080142040a00100d"
)

_blocks: list[Any] = []
"""The blocks of the arena that ``_shrink_in_steps`` holds."""


@cache
def _engine() -> Any:
    """Import onnxruntime, and give it one bounded arena for all the models of this process."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as ort

    ort.set_default_logger_severity(4)
    ort.create_and_register_allocator(_arena(ort), ort.OrtArenaCfg({"max_mem": MAX_RUN_BYTES}))
    return ort


def _arena(ort: Any) -> Any:
    kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    return ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT)


def _options(threads: int = 1) -> Any:
    options = _engine().SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4
    for key in (
        "use_env_allocators",
        "use_device_allocator_for_initializers",
        "force_spinning_stop",
    ):
        options.add_session_config_entry(f"session.{key}", "1")
    return options


def _session(
    graph: bytes, options: Any, weights: memoryview | None = None, name: str = onnx_image.WEIGHTS
) -> Any:
    if weights is not None:
        files = [name], [weights], [len(weights)]
        options.add_external_initializers_from_files_in_memory(*files)
    return _engine().InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=0)


@cache
def _shrinker() -> Callable[[], object]:
    """Return a function that frees the arena's unused memory, by running a tiny model.

    The arena shrinks only at the end of a run. It never gives up the first run's region, so the
    tiny model runs once here, before any other.
    """
    options = _engine().RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    shrink = partial(_session(_IDENTITY, _options()).run, None, {"x": [0.0]}, options)
    shrink()
    return shrink


def _shrink_in_steps() -> Iterator[None]:
    """Free the arena's unused memory, a little for each item.

    The engine frees it all in one long call. So its free space is first taken from it, block by
    block, and the pages of each block are given back. That leaves the call little to do.
    """
    ort, meter = _engine(), pages.Meter()
    take = partial(ort.OrtValue.ortvalue_from_shape_and_type, [_BLOCK_BYTES], np.uint8)
    while True:
        mapped = meter.read().mapped
        try:
            _blocks.append(take(memory_info=_arena(ort)))
        except Exception:  # The arena is full, or this version of the engine lends none of it.
            break
        if meter.read().mapped >= mapped + _BLOCK_BYTES:  # It has grown, so it had no more space.
            break
        pages.discard(_blocks[-1].data_ptr(), _BLOCK_BYTES)
        yield
    while _blocks:
        _blocks.pop()
        yield
    _shrinker()()


def _cause(error: Exception) -> str:
    """Return the engine's message on one line, without its status code and source location."""
    return " ".join(_PREAMBLE.sub("", str(error)).split())


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    formats = ("onnx",)
    relative_time = Performance(float16=1.2, float32=1.2, quant8=1.2)
    remedy = "Install Trilane's extra 'onnxruntime' for the daemon."

    def version(self) -> str:
        return str(_engine().__version__)

    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        from trilane.workers.compute.importers import reading
        from trilane.workers.compute.importers.from_onnx import in_place
        from trilane.workers.compute.importers.from_onnx.model import parse

        model = parse(source.data, source.max_nesting)
        if missing := reading.missing_files(model, source.sidecars):
            raise MissingSidecarsError(missing)
        common = common_signature(source)
        files = in_place.with_itself(source.data, source.sidecars)
        _fix_initialisers(model)
        _forget_shapes(model)
        hidden = onnx_image.hide_large_matrices(model)
        (inputs, outputs), data, optimised = _optimise(model, files)
        model.graph.initializer.extend(hidden)
        _fix_initialisers(model)
        onnx_image.write(model, {**files, _CHECKED: data}, image)
        image.write(bytes([optimised * _OPTIMISED | bool(hidden) * _UNPACKED]))
        return agreed_signature(Signature(inputs[: len(inputs) - len(hidden)], outputs), common)

    def open(self, image: memoryview, threads: int) -> Executable:
        return _Session(image[:-1], threads, flags=image[-1])


def _optimise(
    model: ModelProto, files: Mapping[str, memoryview]
) -> tuple[Signature, memoryview, bool]:
    """Have the engine check a model, and replace it by the optimised one unless it is too large.

    Returns its signature, the bytes that then hold its weights, and whether it is optimised.
    """
    from trilane.workers.compute.importers.from_onnx.in_place import without_weights

    with shm.frozen_file("plain") as (plain, file):
        onnx_image.write(model, files, file, _CHECKED)
    weights, options, optimised = shm.map_frozen(plain), _options(), shm.create("optimised")
    options.add_session_config_entry("session.disable_prepacking", "1")
    if saves := len(weights) <= _LARGEST_OPTIMISED_BYTES:
        options.optimized_model_filepath = f"/proc/self/fd/{optimised.number}"
        options.add_session_config_entry("session.save_model_format", "ONNX")
    try:
        signature = _signature(
            _session(onnx_image.graph_of(weights), options, weights, _CHECKED), model
        )
    except TrilaneError:
        raise
    except Exception as error:
        raise _refusal(model, error) from None
    if saves:
        weights = shm.map_frozen(optimised)
        model.ParseFromString(without_weights(weights, _CHECKED))  # type: ignore[arg-type, unused-ignore]
    return signature, weights, saves


def _fix_initialisers(model: ModelProto) -> None:
    """Remove the initialisers from the graph's inputs, where old files list them.

    One that is optimised away would otherwise become a real input.
    """
    stored, inputs = {tensor.name for tensor in model.graph.initializer}, model.graph.input
    for index in reversed(range(len(inputs))):
        if inputs[index].name in stored:
            del inputs[index]
    model.ir_version = max(model.ir_version, 4)


def _forget_shapes(model: ModelProto) -> None:
    """Remove every declared shape but the inputs'.

    They are often stale, and the engine would fold them into constants.
    """
    from trilane.workers.compute.importers.from_onnx.order import all_graphs

    for _, graph in all_graphs(model.graph):
        given = {info.name for info in graph.input}
        for info in (*graph.value_info, *graph.output):
            if info.name not in given and info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")


def _signature(session: Any, model: ModelProto) -> Signature:
    ranked = {info.name for info in model.graph.input if info.type.tensor_type.HasField("shape")}

    def spec(argument: Any) -> TensorSpec:
        kind = argument.type.removeprefix("tensor(").removesuffix(")")
        if (dtype := DTYPES.get(_TYPES.get(kind, kind))) is None:
            raise NotSupportedError(f"{argument.name!r} has the unsupported type {kind}.")
        shape = tuple(
            size if isinstance(size, int) and size >= 0 else None for size in argument.shape
        )
        known = shape or argument.name in ranked  # The engine gives () for an unknown rank too.
        return TensorSpec(argument.name, shape if known else None, dtype)

    return Signature(
        tuple(map(spec, session.get_inputs())), tuple(map(spec, session.get_outputs()))
    )


def _refusal(model: ModelProto, error: Exception) -> TrilaneError:
    if pages.is_shortage(error):
        return ResourceExhaustedError(f"onnxruntime ran out of memory: {_cause(error)}")
    message = f"onnxruntime refuses it: {_cause(error).rstrip('.')}."
    return UnsupportedNodesError(message, dict(_refused_nodes(model)))


def _refused_nodes(model: ModelProto) -> Iterator[tuple[str, str]]:
    """Yield the name of each node that the engine lacks, with the reason.

    The engine names only the first such node, so each is tried alone.
    """
    from onnx import TensorProto, helper, shape_inference

    graph = shape_inference.infer_shapes(model).graph
    types = {
        x.name: x.type.tensor_type.elem_type
        for x in (*graph.input, *graph.value_info, *graph.output)
    }
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for index, node in enumerate(graph.node):
        given = {name: types.get(name) or TensorProto.FLOAT for name in node.input if name}
        inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in given.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        alone = helper.make_model(
            helper.make_graph([node], "alone", inputs, outputs),
            opset_imports=model.opset_import,
            ir_version=model.ir_version,
            functions=model.functions,
        )
        try:
            _session(alone.SerializeToString(), _options())
        except Exception as error:
            if re.search(
                "not a registered|No Op registered|not find an implementation", str(error)
            ):
                yield node.name or f"#{index}", _cause(error)


class _Session(Executable):
    """A model on onnxruntime."""

    def __init__(self, image: memoryview, threads: int, *, flags: int) -> None:
        _shrinker()
        self._image, self._threads, self._flags = image, threads, flags
        self._session = self._open(_options(threads))
        self._inputs = [argument.name for argument in self._session.get_inputs()]
        self._outputs = [argument.name for argument in self._session.get_outputs()]
        self._run_options = _engine().RunOptions()

    def _open(self, options: Any) -> Any:
        options.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
        if self._flags & _UNPACKED:
            options.add_session_config_entry("session.disable_prepacking", "1")
        if self._flags & _OPTIMISED:
            options.graph_optimization_level = _engine().GraphOptimizationLevel.ORT_DISABLE_ALL
        return _session(onnx_image.graph_of(self._image), options, self._image)

    def run(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Sequence[Array]:
        return self._run(self._session, inputs, checkpoint)

    def _run(self, session: Any, inputs: Sequence[Array], checkpoint: Checkpoint) -> list[Array]:
        """Run the model.

        It starts again after an ``interrupt`` that was not meant for it, or if it lacks the memory
        that a trim is holding.
        """
        feed, options = dict(zip(self._inputs, inputs, strict=True)), self._run_options
        while True:
            checkpoint()
            try:
                return session.run(self._outputs, feed, options)  # type: ignore[no-any-return]
            except Exception as error:
                if not options.terminate and not (_blocks and pages.is_shortage(error)):
                    kind = ResourceExhaustedError if pages.is_shortage(error) else InvalidDataError
                    raise kind(f"onnxruntime cannot run these inputs: {_cause(error)}") from None
                options.terminate = False
                _blocks.clear()

    def interrupt(self) -> None:
        self._run_options.terminate = True

    def profile(
        self, inputs: Sequence[Array], checkpoint: Checkpoint, runs: int
    ) -> Sequence[Sequence[Timing]]:
        with tempfile.TemporaryDirectory(prefix="trilane-") as folder:
            options = _options(self._threads)
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            session = self._open(options)
            for _ in range(1 + runs):
                self._run(session, inputs, checkpoint)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        return list(_timings(events))[-runs:]

    def trim_in_steps(self) -> Iterator[None]:
        return _shrink_in_steps()

    def close_in_steps(self) -> Iterator[None]:
        del self._session, self._image
        yield from _shrink_in_steps()

    def trim(self) -> None:
        list(self.trim_in_steps())

    def close(self) -> None:
        list(self.close_in_steps())


def _timings(events: Sequence[dict[str, Any]]) -> Iterator[list[Timing]]:
    """Split the engine's trace into runs. A run's event follows those of its nodes."""
    nodes: list[dict[str, Any]] = []
    for event in events:
        if event["name"].endswith("_kernel_time"):
            nodes.append(event)
        elif event["name"] == "model_run":
            yield [_timing(node, event["ts"]) for node in nodes]
            nodes = []


def _timing(event: dict[str, Any], origin: int) -> Timing:
    """Convert a node's event, whose times are in microseconds."""
    facts, name = event["args"], event["name"].removesuffix("_kernel_time")
    weights, written = int(facts["parameter_size"]), int(facts["output_size"])
    times_ms = (event["ts"] - origin) / 1000, event["dur"] / 1000
    read = weights + int(facts["activation_size"])
    return Timing(facts["op_name"], (name,), *times_ms, read, written, weights)
