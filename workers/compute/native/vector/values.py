"""Scalars and vectors of numpy's types, with numpy's arithmetic.

A vector may have any number of lanes; LLVM spreads a wide one over several registers. Where a
scalar or a Python number meets a vector, it is repeated in every lane.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partialmethod
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from trilane.workers.compute.native.target import Dot
from trilane.workers.compute.native.vector.writer import current
from trilane.workers.compute.workspace import DType

FLOAT, INT32, INDEX, BOOL = map(np.dtype, ("float32", "int32", "int64", "bool"))

_INSTRUCTIONS = {  # For floats, for signed integers, and for the unsigned and truth values.
    "+": ("fadd contract", "add", "add"),
    "-": ("fsub contract", "sub", "sub"),
    "*": ("fmul contract", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}


def type_name(dtype: DType, lanes: int = 0) -> str:
    if dtype.kind == "f":
        element = {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    else:
        element = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return f"<{lanes} x {element}>" if lanes else element


def _operator(symbol: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = alike(other, self) if reflected else alike(self, other)
        instruction = _INSTRUCTIONS[symbol][{"f": 0, "i": 1}.get(a.dtype.kind, 2)]
        dtype = BOOL if "cmp" in instruction else a.dtype
        return emit(f"{instruction} {a}, {b.text}", dtype, a.lanes)

    return apply


class Value:
    """A number of the running code, or a vector of them if it has ``lanes``."""

    __slots__ = ("dtype", "lanes", "text")

    def __init__(self, text: str, dtype: DType, lanes: int = 0) -> None:
        self.text, self.dtype, self.lanes = text, dtype, lanes

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the code runs; use `when` or `where`")

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__ = _operator("/")  # Integers round towards zero.
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    equals, differs = _operator("=="), _operator("!=")

    def __neg__(self) -> Value:
        return emit(f"fneg {self}", self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.apply("fabs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def renamed(self, text: str) -> Value:
        """Return a value of the same type, which LLVM knows by another name."""
        return Value(text, self.dtype, self.lanes)

    def apply(self, name: str, *others: Operand) -> Value:
        """Apply one of LLVM's functions whose operands and result all have one type."""
        operands = alike(self, *others)
        first = operands[0]
        return first.renamed(intrinsic(f"{name}.{first.suffix}", first.type, *operands))

    multiply_add, copysign = partialmethod(apply, "fma"), partialmethod(apply, "copysign")

    @property
    def suffix(self) -> str:
        """The type, as it is written in the names of LLVM's functions."""
        kind = "f" if self.dtype.kind == "f" else "i"
        return f"{f'v{self.lanes}' if self.lanes else ''}{kind}{8 * self.dtype.itemsize}"

    def to(self, dtype: DTypeLike) -> Value:
        """Convert as numpy does. A float that an integer type cannot hold gives some integer."""
        old, new = self.dtype, np.dtype(dtype)
        if old == new:
            return self
        if new == BOOL:
            return self.differs(0)
        if old.kind == "f" and new.kind != "f":
            if new.itemsize < 4:
                return self.to(INT32).to(new)
            whole = self._convert("fptosi" if new.kind == "i" else "fptoui", new)
            return emit(f"freeze {whole}", new, self.lanes)
        if new.kind == "f" and old.kind != "f":
            return self._convert("sitofp" if old.kind == "i" else "uitofp", new)
        if old != BOOL and old.itemsize == new.itemsize:
            return Value(self.text, new, self.lanes)
        if new.itemsize < old.itemsize:
            return self._convert("fptrunc" if new.kind == "f" else "trunc", new)
        return self._convert({"f": "fpext", "i": "sext"}.get(old.kind, "zext"), new)

    def _convert(self, instruction: str, dtype: DType) -> Value:
        return emit(f"{instruction} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes)

    def bits_as(self, dtype: DTypeLike) -> Value:
        new = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // new.itemsize
        return emit(f"bitcast {self} to {type_name(new, lanes)}", new, lanes)

    def nearest_integer(self) -> Value:
        """Round to the nearest int32, and ties to the even one."""
        result = Value("", INT32, self.lanes)
        name = f"lrint.{result.suffix}.{self.suffix}"
        return result.renamed(intrinsic(name, result.type, self))

    def broadcast(self, lanes: int) -> Value:
        if self.lanes or not lanes:
            return self
        one = f"insertelement {type_name(self.dtype, 1)} poison, {self}, i32 0"
        return emit(one, self.dtype, 1).pick([0] * lanes)

    def pick(self, indices: Iterable[int], other: Value | None = None) -> Value:
        """Make a vector of the lanes at these indices. Those past the end index ``other``."""
        places = [f"i32 {index}" for index in indices]
        second = other if other is not None else self.renamed("zeroinitializer")
        order = f"<{len(places)} x i32> <{', '.join(places)}>"
        return emit(f"shufflevector {self}, {second}, {order}", self.dtype, len(places))

    def resized(self, lanes: int) -> Value:
        """The first lanes, with zeros after them if there are too few."""
        if lanes == self.lanes:
            return self
        return self.pick(min(lane, self.lanes) for lane in range(lanes))

    def folded(self, combine: Callable[[Value, Value], Value], lanes: int = 0) -> Value:
        """Combine the two halves again and again, down to this many lanes or to a scalar."""
        if self.lanes == 1 and not lanes:
            return emit(f"extractelement {self}, i32 0", self.dtype)
        if self.lanes == lanes:
            return self
        half = self.lanes // 2
        low, high = self.pick(range(half)), self.pick(range(half, self.lanes))
        return combine(low, high).folded(combine, lanes)


Operand: TypeAlias = Value | float
Index: TypeAlias = Value | int


def emit(instruction: str, dtype: DType, lanes: int = 0) -> Value:
    """Add an instruction to the kernel, and return its result."""
    return Value(current().assign(instruction), dtype, lanes)


def intrinsic(name: str, result: str, *given: object) -> str:
    """Call one of LLVM's functions. Each operand must print as its type and then its value."""
    function, operands = current(), list(map(str, given))
    types = (o[: o.index(">") + 1] if o.startswith("<") else o.split()[0] for o in operands)
    function.declarations.add(f"declare {result} @llvm.{name}({', '.join(types)})")
    call = f"call {result} @llvm.{name}({', '.join(operands)})"
    if result == "void":
        function.lines.append(call)
        return ""
    return function.assign(call)


def constant(number: float, dtype: DTypeLike, lanes: int = 0) -> Value:
    kind = np.dtype(dtype)
    if kind.kind == "f":
        text = f"0x{struct.pack('>d', float(np.array(number, kind))).hex()}"
    else:
        text = str(bool(number)).lower() if kind == BOOL else str(int(number))
    return Value(f"splat ({type_name(kind)} {text})" if lanes else text, kind, lanes)


def vector_of(numbers: Iterable[float], dtype: DType) -> Value:
    elements = [str(constant(number, dtype)) for number in numbers]
    return Value(f"<{', '.join(elements)}>", dtype, len(elements))


def alike(*operands: Operand, lanes: int = 0) -> list[Value]:
    """Turn the operands into values with the first value's type, and the widest one's lanes."""
    values = [x for x in operands if isinstance(x, Value)]
    dtype, lanes = values[0].dtype if values else INDEX, max([lanes, *(x.lanes for x in values)])
    return [
        x.broadcast(lanes) if isinstance(x, Value) else constant(x, dtype, lanes) for x in operands
    ]


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = alike(if_true, if_false, lanes=condition.lanes)
    return emit(f"select {condition}, {a}, {b}", a.dtype, a.lanes)


def at_least(x: Value, low: Operand) -> Value:
    """Raise ``x`` to a bound, in one instruction.

    A NaN in ``x`` stays, but one in the bound may be lost.
    """
    if x.dtype.kind == "f" and current().target.machine == "aarch64":
        return x.apply("maximum", low)
    return where(x < low, low, x)


def at_most(x: Value, high: Operand) -> Value:
    if x.dtype.kind == "f" and current().target.machine == "aarch64":
        return x.apply("minimum", high)
    return where(x > high, high, x)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return at_most(at_least(x, low), high)


def maximum(a: Value, b: Value) -> Value:
    """Return the greater of two values, or a NaN if either is one."""
    return _or_nan(at_least(a, b), b)


def minimum(a: Value, b: Value) -> Value:
    return _or_nan(at_most(a, b), b)


def _or_nan(result: Value, b: Value) -> Value:
    """Make the result a NaN wherever ``b`` is one. On ARM it is so already."""
    if result.dtype != FLOAT or current().target.machine == "aarch64":
        return result
    return (result.bits_as(INT32) | -b.differs(b).to(INT32)).bits_as(FLOAT)


def joined(vectors: Sequence[Value]) -> Value:
    """Concatenate vectors into one."""
    if len(vectors) == 1:
        return vectors[0]
    half = (len(vectors) + 1) // 2
    low, high = joined(vectors[:half]), joined(vectors[half:])
    return low.pick(range(low.lanes + high.lanes), high.resized(low.lanes))


def dot_add(dot: Dot, sums: Value, activations: Value, weights: Value) -> Value:
    """Add to each lane of the sums the products of its ``dot.depth`` neighbouring integers."""
    if dot.intrinsic is None:
        products = activations.to(INT32) * weights.to(INT32)
        for first in range(dot.depth):
            sums += products.pick(range(first, products.lanes, dot.depth))
        return sums
    if dot.saturates:
        return add_pairs(sums, pair_products(dot, activations, weights))
    if dot.depth == 2:  # This one multiplies and adds pairs, but does not accumulate.
        return sums + sums.renamed(intrinsic(dot.intrinsic, sums.type, activations, weights))
    return sums.renamed(intrinsic(dot.intrinsic, sums.type, sums, activations, weights))


def pair_products(dot: Dot, activations: Value, weights: Value) -> Value:
    """Multiply bytes with an instruction that ``saturates``, which adds neighbours in 16 bits."""
    assert dot.intrinsic
    pairs = constant(0, "int16", activations.lanes // 2)
    return pairs.renamed(intrinsic(dot.intrinsic, pairs.type, activations, weights))


def add_pairs(sums: Value, pairs: Value, factor: int = 1) -> Value:
    """Add to each lane of the sums its two neighbouring integers of 16 bits, times a factor."""
    return dot_add(current().target.words, sums, pairs, constant(factor, "int16", pairs.lanes))
