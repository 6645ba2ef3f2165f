"""A model on onnxruntime, as a worker runs it."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trilane.runtime.errors import InvalidDataError, ResourceExhaustedError
from trilane.runtime.reports import Timing
from trilane.runtime.system import pages
from trilane.runtime.tensors import Array, Signature
from trilane.workers.backends.base import Checkpoint, Executable, Places
from trilane.workers.backends.onnx_runtime import engine
from trilane.workers.backends.onnx_runtime.image import Flags, flags_of, graph_of, passed_on
from trilane.workers.backends.onnx_runtime.provider import Provider
from trilane.workers.backends.onnx_runtime.state import Forecast
from trilane.workers.compute.native.loader import address_of

_LEAST_BOUND_BYTES = 96 << 10
"""State is copied to its places if its tensors are smaller on average, as binding takes longer."""


def open_image(image: memoryview, options: Any, provider: Provider | None) -> Any:
    """Make one of the engine's sessions, which uses the image's weights in place."""
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    if Flags.UNPACKED in flags_of(image):
        options.add_session_config_entry("session.disable_prepacking", "1")
    if Flags.OPTIMISED in flags_of(image):
        options.graph_optimization_level = engine.module().GraphOptimizationLevel.ORT_DISABLE_ALL
    new_session = provider.new_session if provider else engine.new_session
    return new_session(graph_of(image), options, image)


class Session(Executable):
    """A model on onnxruntime."""

    def __init__(self, image: memoryview, threads: int, provider: Provider | None) -> None:
        engine.shrinker()
        self._image, self._threads, self._provider = image, threads, provider
        self._session = open_image(self._image, engine.new_options(threads), provider)
        self._inputs = [argument.name for argument in self._session.get_inputs()]
        self._outputs = [argument.name for argument in self._session.get_outputs()]
        self._run_options = engine.module().RunOptions()
        self._passed = {out: index for out, (index, _) in passed_on(self._session).items()}
        self._forecast = Forecast()
        self._can_bind = True

    def run(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Sequence[Array]:
        outputs = self._run(self._session, inputs, checkpoint)
        for out, index in self._passed.items():  # Another output's buffer may be that input's.
            outputs[out] = inputs[index].copy()
        return outputs

    def step(
        self, inputs: Sequence[Array], places: Places, checkpoint: Checkpoint
    ) -> Sequence[Array]:
        passed, size = self._passed, 0
        for out, (index, _) in places.items():
            size += 0 if out in passed else inputs[index].nbytes
        if size < _LEAST_BOUND_BYTES * len(places) or not self._can_bind:
            outputs = self._run(self._session, inputs, checkpoint)
        else:
            outputs = self._run_in_place(inputs, places, checkpoint)
        for out, index in passed.items():
            is_unchanged = out in places and places[out][0] == index
            outputs[out] = inputs[index] if is_unchanged else inputs[index].copy()
        return outputs

    def _run_in_place(
        self, inputs: Sequence[Array], places: Places, checkpoint: Checkpoint
    ) -> list[Array]:
        """Run into the places if the forecast allows, and run as usual if that fails."""
        places = {out: place for out, place in places.items() if out not in self._passed}
        outputs, targets = None, self._forecast.targets(inputs, places)
        if targets:
            checkpoint()
            with contextlib.suppress(Exception):  # The engine refuses a target of another shape.
                outputs = self._run_bound(inputs, targets)
        if outputs is None:
            has_failed = bool(targets) and not self._run_options.terminate
            outputs = self._run(self._session, inputs, checkpoint)
            if has_failed and all(outputs[out].shape == x.shape for out, x in targets.items()):
                self._can_bind = False  # The fault is the model's, as when it takes strings.
        self._forecast.note(inputs, places, outputs)
        return outputs

    def _run_bound(self, inputs: Sequence[Array], targets: dict[int, Array]) -> list[Array]:
        binding = self._session.io_binding()
        for name, array in zip(self._inputs, inputs, strict=True):
            binding.bind_cpu_input(name, array)
        for out, name in enumerate(self._outputs):
            if (target := targets.get(out)) is None:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cpu", 0, target.dtype, target.shape, address_of(target))
        self._session.run_with_iobinding(binding, self._run_options)
        values = binding.get_outputs_as_ortvaluevector()
        return [
            targets[out]
            if out in targets and values[out].data_ptr() == address_of(targets[out])
            else values[out].numpy()
            for out in range(len(self._outputs))
        ]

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
                if not options.terminate and not (engine.held_blocks and pages.is_shortage(error)):
                    kind = ResourceExhaustedError if pages.is_shortage(error) else InvalidDataError
                    raise kind(
                        f"onnxruntime cannot run these inputs: {engine.cause(error)}"
                    ) from None
                options.terminate = False
                engine.held_blocks.clear()

    def warm(self, signature: Signature, checkpoint: Checkpoint) -> None:
        if Flags.UNTRIED not in flags_of(self._image):
            super().warm(signature, checkpoint)

    def interrupt(self) -> None:
        """A provider's run is left alone, since work that it has queued would hold up the next."""
        self._run_options.terminate = self._provider is None or self._provider.is_cpu

    def profile(
        self, inputs: Sequence[Array], checkpoint: Checkpoint, runs: int
    ) -> Sequence[Sequence[Timing]]:
        with tempfile.TemporaryDirectory(prefix="trilane-") as folder:
            options = engine.new_options(self._threads)
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            session = open_image(self._image, options, self._provider)
            for _ in range(1 + runs):
                self._run(session, inputs, checkpoint)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        return list(_timings(events))[-runs:]

    def trim_in_steps(self) -> Iterator[None]:
        return engine.shrink_in_steps()

    def close_in_steps(self) -> Iterator[None]:
        del self._session, self._image
        yield from engine.shrink_in_steps()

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
