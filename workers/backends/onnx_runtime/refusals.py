"""Why the device refuses a model: for a reason of Trilane's, or for the engine's own."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from onnx import ModelProto, NodeProto, TensorProto, helper, shape_inference

from trilane.runtime.errors import NotSupportedError, ResourceExhaustedError, TrilaneError
from trilane.runtime.system import pages
from trilane.workers.backends.onnx_runtime import engine
from trilane.workers.compute.importers.from_onnx.order import all_nodes, stored_tensors
from trilane.workers.compute.importers.refusals import UnsupportedNodesError

_LACKING = re.compile("not a registered|No Op registered|not find an implementation")
_NO_LIBRARIES = " If that operator comes from a library, the daemon loads none for a client."
_COMMON_DOMAINS = "", "ai.onnx", "ai.onnx.ml", "com.microsoft"
_CONTAINERS = {
    "seq": "a sequence",
    "map": "a map",
    "optional": "an optional",
    "sparse_tensor": "a sparse tensor",
}


def refuse_paths(model: ModelProto) -> None:
    """Refuse the nodes that would have the engine open a path, or run code from the file."""
    nodes = all_nodes(node for holder in (model.graph, *model.functions) for node in holder.node)
    reasons = {
        node.name or f"#{index}": why for index, node in enumerate(nodes) if (why := _danger(node))
    }
    if reasons:
        raise UnsupportedNodesError(
            f"{'; '.join(dict.fromkeys(reasons.values()))}, and the daemon opens no path and runs "
            "no code that a client names. Export the model without that.",
            reasons,
        )


def _danger(node: NodeProto) -> str | None:
    if node.domain == "com.microsoft" and node.op_type in ("EPContext", "Snpe"):
        return f"{node.op_type} holds or names code that was compiled for an accelerator"
    locales = (x for x in node.attribute if x.name == "locale")
    if node.op_type == "StringNormalizer" and any(b"/" in x.s or x.ref_attr_name for x in locales):
        return "StringNormalizer has a locale that is a path, or that its caller chooses"
    return None


def refuse_other_domains(model: ModelProto, accelerator: str) -> None:
    """Refuse the operators that are a provider's own, which may carry code or be for the CPU."""
    local = {(function.domain, function.name) for function in model.functions}
    nodes = all_nodes(node for holder in (model.graph, *model.functions) for node in holder.node)
    reasons = {
        node.name: f"it has operators of the domain {node.domain!r}"
        for node in nodes
        if node.domain not in _COMMON_DOMAINS and (node.domain, node.op_type) not in local
    }
    if reasons:
        raise UnsupportedNodesError(
            f"{'; '.join(dict.fromkeys(reasons.values()))}, and the accelerator {accelerator!r} is "
            "given only those of ONNX and com.microsoft. If this file was optimised for one "
            "provider, as an .ort file is for the CPU, load the ONNX file that it was made from.",
            reasons,
        )


def of_edge(side: str, name: str, kind: str) -> NotSupportedError:
    """Explain why an input or output cannot be of a kind, which is in the engine's notation."""
    outer, _, inner = kind.removesuffix(")").partition("(")
    if outer == "tensor":
        return NotSupportedError(
            f"{side} {name!r} has elements of {inner}, which is not among the types of numpy that "
            "a request can carry. Export the model with a Cast at that place."
        )
    return NotSupportedError(
        f"{side} {name!r} is {_CONTAINERS.get(outer, 'no tensor')}, {kind}, and a request carries "
        "only plain tensors. Export the model with tensors in its place."
    )


def of_engine(model: ModelProto, error: Exception) -> TrilaneError:
    """Explain the engine's error in loading a model."""
    if pages.is_shortage(error):
        return ResourceExhaustedError(f"onnxruntime ran out of memory: {engine.cause(error)}")
    message = f"onnxruntime refuses it: {engine.cause(error).rstrip('.')}."
    reasons: dict[str, str] = {}
    if _LACKING.search(message):
        with contextlib.suppress(Exception):  # A damaged file then gets one reason for all nodes.
            reasons.update(_lacking_nodes(model))
    return UnsupportedNodesError(message + _NO_LIBRARIES * ("not a registered" in message), reasons)


def _lacking_nodes(model: ModelProto) -> Iterator[tuple[str, str]]:
    """Yield the name of each node that the engine lacks, with the reason.

    The engine names only the first such node, so each is tried alone.
    """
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
        if any(tensor.data_location for tensor in stored_tensors(alone)):
            continue  # The engine would open the file that it names.
        try:
            engine.new_session(alone.SerializeToString(), engine.new_options())
        except Exception as error:
            if _LACKING.search(str(error)):
                yield node.name or f"#{index}", engine.cause(error)
