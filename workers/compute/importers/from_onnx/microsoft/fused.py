"""Translators for activations, and for the products and convolutions that have one built in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import field
from onnx import helper

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.microsoft.standard import standard_node
from trilane.workers.compute.importers.from_onnx.node import (
    Options,
    RefusedWithinError,
    SourceNode,
    translate,
    translates,
)
from trilane.workers.compute.importers.from_onnx.operators.quantised import multiply
from trilane.workers.compute.ir.emitter import rank_of
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.ops.arithmetic.activations import Clamp, Gelu, Sigmoid
from trilane.workers.compute.ops.arithmetic.elementwise import Add, Mul

_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
"""The activations that onnxruntime fuses, each with the names of its parameters."""


class _Quick(Options):
    alpha: float = 1.702


class _Product(Options, rename="camel"):
    alpha: float = 1.0
    trans_a: int = 0
    trans_b: int = 0
    trans_batch_a: int = 0
    trans_batch_b: int = 0


class _Gemm(Options):
    alpha: float = 1.0
    beta: float = 1.0
    trans_a: int = field(default=0, name="transA")
    trans_b: int = field(default=0, name="transB")
    activation: str = ""
    activation_alpha: float | None = None
    activation_beta: float | None = None
    activation_gamma: float | None = None


class _Convolution(Options):
    activation: str = ""
    activation_params: tuple[float, ...] = ()


@translates("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _gelu(node: SourceNode) -> Value:
    x, bias = node.input(0), node.optional_input(1)
    op = Gelu("tanh" if node.op_type == "FastGelu" else "none")
    return node.emit(op, node.emit(Add(), x, bias) if bias else x)


@translates("com.microsoft.QuickGelu")
def _quick_gelu(node: SourceNode) -> Value:
    x = node.input(0)
    return node.emit(Mul(), x, node.emit(Sigmoid(), node.times(x, node.options(_Quick).alpha)))


@translates("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(node: SourceNode) -> Value:
    how = node.options(_Product)

    def arranged(x: Value, transposed: int, rows_first: int) -> Value:
        """``rows_first`` means that the rows come before the axes of the stack."""
        if not (transposed or rows_first) or (rank := rank_of(x)) < 2:
            return x
        *stack, rows = [*range(1, rank - 1), 0] if rows_first else range(rank - 1)
        return node.transpose(x, *stack, *[rows, rank - 1][:: -1 if transposed else 1])

    a = arranged(node.input(0), how.trans_a, how.trans_batch_a)
    b = arranged(node.input(1), how.trans_b, how.trans_batch_b)
    return node.times(multiply(node, a, b), how.alpha)


def _activated(node: SourceNode, x: Value, name: str, parameters: Sequence[float]) -> Value:
    """Apply the standard operator of this name, with its parameters in their order."""
    if not name:
        return x
    if name == "Clip" and len(parameters) == 2:
        return node.emit(Clamp(*parameters), x)
    if name not in _ACTIVATIONS:
        raise NotSupportedError(f"the activation '{name}'")
    attributes: dict[str, Any] = dict(zip(_ACTIVATIONS[name], parameters, strict=False))
    step = helper.make_node(name, ["x"], ["y"], node.sources[0], **attributes)
    graph = helper.make_graph([step], name, [], [helper.make_empty_tensor_value_info("y")])
    return RefusedWithinError.check(node.read_graph(graph, {"x": x}, node.scope.apart()))[0]


@translates("com.microsoft.FusedGemm")
def _fused_gemm(node: SourceNode) -> Value:
    how = node.options(_Gemm)
    attributes = {
        "alpha": how.alpha,
        "beta": how.beta,
        "transA": how.trans_a,
        "transB": how.trans_b,
    }
    given = how.activation_alpha, how.activation_beta, how.activation_gamma
    (y,) = translate(standard_node(node, "Gemm", node.inputs[:3], attributes))
    return _activated(node, y, how.activation, [x for x in given if x is not None])


@translates("com.microsoft.FusedConv")
def _fused_conv(node: SourceNode) -> Value:
    names = [name for name in node.attributes if not name.startswith("activation")]
    attributes = {name: node.attributes.pop(name) for name in names}
    how = node.options(_Convolution)
    (y,) = translate(standard_node(node, "Conv", node.inputs[:3], attributes))
    y = node.emit(Add(), y, addend) if (addend := node.optional_input(3)) else y
    return _activated(node, y, how.activation, how.activation_params)
