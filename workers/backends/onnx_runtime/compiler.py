"""Turns an ONNX or ORT file into an image that the engine is known to open."""

from __future__ import annotations

import contextlib
import copy
import mmap
import re
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

from onnx import ModelProto, TensorProto

from trilane.runtime.errors import NotSupportedError, TrilaneError
from trilane.runtime.system import shm
from trilane.runtime.tensors import DTYPES, Signature, TensorSpec
from trilane.workers.backends.core import common_signature
from trilane.workers.backends.onnx_runtime import engine, refusals, rewrites, weights, zip_maps
from trilane.workers.backends.onnx_runtime.image import Flags, finish, graph_of, passed_on
from trilane.workers.backends.onnx_runtime.provider import Provider
from trilane.workers.backends.onnx_runtime.session import open_image
from trilane.workers.backends.signatures import agreed_signature
from trilane.workers.backends.source import MissingSidecarsError, ModelSource
from trilane.workers.compute.importers import ort_file
from trilane.workers.compute.importers.from_onnx.in_place import with_itself, without_weights
from trilane.workers.compute.importers.from_onnx.model import external_file_names, parse
from trilane.workers.compute.importers.from_onnx.order import all_nodes, stored_tensors

LARGEST_OPTIMISED_BYTES = 2**30  # The engine saves a graph as one protobuf, of 2 GiB at most.
_DECODER_BYTES = 2**30
_SAVED = "/optimised"
"""The optimised model's name among the external files. No real one has a name like it."""
_TYPES: dict[str, Any] = DTYPES | {"float": "float32", "double": "float64", "string": str}
_TYPES_BY_SIDE = {"input": _TYPES, "output": _TYPES | {"float8e4m3fn": "uint8"}}
"""The engine gives that one type as its bytes, and takes it in no form."""


def compile_model(source: ModelSource, image: BinaryIO, provider: Provider | None) -> Signature:
    is_ort = source.format == "ort"
    model = parse(ort_file.as_onnx(source.data) if is_ort else source.data, source.max_nesting)
    if not source.sidecars.keys() >= set(names := external_file_names(model)):
        raise MissingSidecarsError(names)
    refusals.refuse_paths(model)
    if provider and not provider.is_cpu:
        rewrites.name_nodes(model)
        refusals.refuse_other_domains(model, provider.name)
    common, files = common_signature(source), with_itself(source.data, source.sidecars)
    is_final = is_ort and not ort_file.awaits_optimising(source.data)
    try:
        zip_maps.bypass(model)
        if not is_final:
            rewrites.cut_passed_inputs(model)
        rewrites.hoist_inner_weights(model, files)
        flags = Flags.OPTIMISED if is_final else Flags.NONE
        if provider:
            own = _write_for(provider, model, files, image, flags)
        else:
            optimised = None if is_final else _write_optimised(copy.deepcopy(model), files, image)
            own = optimised or _write(model, files, image, flags)
    except TrilaneError:
        raise
    except Exception as error:
        raise refusals.of_engine(model, error) from None
    return agreed_signature(own, common)


def _write_for(
    provider: Provider,
    model: ModelProto,
    files: Mapping[str, memoryview],
    image: BinaryIO,
    flags: Flags,
) -> Signature:
    """Write a model that each worker will optimise, since a saved graph suits only the CPU."""
    rewrites.remove_labels(model)
    rewrites.note_shape_nodes(model)
    plain = copy.deepcopy(model)
    rewrites.fix_initialisers(plain)
    rewrites.forget_shapes(plain)
    with contextlib.suppress(NotSupportedError):  # It may need the shapes that its file declares.
        return _write(plain, files, image, flags, provider)
    return _write(model, files, image, flags, provider)


def _write_optimised(
    model: ModelProto, files: Mapping[str, memoryview], image: BinaryIO
) -> Signature | None:
    """Optimise a model once for all workers, if it is not too large, and write it.

    Returns ``None`` if the engine fails on it. A model may load only as its file has it, and the
    engine cannot save and read back every graph that it can run.
    """
    rewrites.fix_initialisers(model)
    rewrites.forget_shapes(model)
    hidden = rewrites.hide_large_matrices(model)
    flags = Flags.UNPACKED if hidden and not _is_small_decoder(model, hidden, files) else Flags.NONE
    size = model.ByteSize() + sum(weights.external_size(x, files) for x in stored_tensors(model))
    try:
        if size <= LARGEST_OPTIMISED_BYTES:
            saved = _optimise(model, files)
            model.ParseFromString(without_weights(saved, _SAVED))  # type: ignore[arg-type, unused-ignore]
            files, flags = {**files, _SAVED: saved}, flags | Flags.OPTIMISED
        model.graph.initializer.extend(hidden)
        rewrites.fix_initialisers(model)
        rewrites.hoist_inner_weights(model, files)
        return _write(model, files, image, flags)
    except TrilaneError:
        raise
    except Exception:
        return None


def _is_small_decoder(
    model: ModelProto, matrices: Iterable[TensorProto], files: Mapping[str, memoryview]
) -> bool:
    """Whether a model takes a cache, by the usual names, and is worth repacking in each worker.

    A token is products of one row, which take a tenth longer on weights that are used in place.
    """
    has_cache = any(re.search("past|cache", given.name) for given in model.graph.input)
    return has_cache and sum(weights.external_size(x, files) for x in matrices) <= _DECODER_BYTES


def _optimise(model: ModelProto, files: Mapping[str, memoryview]) -> memoryview:
    """Have the engine optimise a model, and return the file that it saves."""
    with shm.frozen_file("plain") as (fd, file):
        weights.write(model, files, file)
        finish(file, model.SerializeToString(), Flags.NONE)
    plain, saved, options = shm.map_frozen(fd), shm.create("optimised"), _checking_options()
    options.optimized_model_filepath = f"/proc/self/fd/{saved.number}"
    options.add_session_config_entry("session.save_model_format", "ONNX")
    engine.new_session(graph_of(plain), options, plain)
    return shm.map_frozen(saved)


def _write(
    model: ModelProto,
    files: Mapping[str, memoryview],
    image: BinaryIO,
    flags: Flags,
    provider: Provider | None = None,
) -> Signature:
    """Write a model's image, open it as a worker will, and return its signature."""
    if _has_seed(model):
        flags |= Flags.UNTRIED
    image.truncate(image.seek(0))
    weights.write(model, files, image)
    finish(image, model.SerializeToString(), flags)
    written = mmap.mmap(image.fileno(), 0, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    return _signature(open_image(memoryview(written), _checking_options(), provider), model)


def _has_seed(model: ModelProto) -> bool:
    """Whether a run advances a sequence of random numbers that the file determines."""
    nodes = all_nodes(node for holder in (model.graph, *model.functions) for node in holder.node)
    return any(attribute.name == "seed" for node in nodes for attribute in node.attribute)


def _checking_options() -> Any:
    options = engine.new_options()
    options.add_session_config_entry("session.disable_prepacking", "1")
    return options


def _signature(session: Any, model: ModelProto) -> Signature:
    declared = (*model.graph.input, *model.graph.output)
    ranked = {info.name for info in declared if info.type.tensor_type.HasField("shape")}

    def spec(side: str, argument: Any) -> TensorSpec:
        kind = argument.type.removeprefix("tensor(").removesuffix(")")
        if kind not in (types := _TYPES_BY_SIDE[side]):
            raise refusals.of_edge(side, argument.name, argument.type)
        shape = [size if isinstance(size, int) and size >= 0 else None for size in argument.shape]
        known = shape or argument.name in ranked  # The engine gives [] for an unknown rank too.
        return TensorSpec(argument.name, shape if known else None, types[kind])

    inputs = [spec("input", argument) for argument in session.get_inputs()]
    results = [spec("output", argument) for argument in session.get_outputs()]
    for out, (index, name) in passed_on(session).items():
        results[out] = TensorSpec(name, inputs[index].shape, inputs[index].dtype)
    return Signature(tuple(inputs), tuple(results))
