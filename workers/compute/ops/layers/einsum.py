"""Einstein summation."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ops.base import INTEGERS, WIDE_FLOATS, Operator, register
from trilane.workers.compute.shapes import Dim, OperandError, Shape, TensorMeta, broadcast, differ
from trilane.workers.compute.workspace import Workspace

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_MOST_OPERANDS = 32


@register
class Einsum(Operator):
    equation: str

    variadic = True
    types = WIDE_FLOATS | INTEGERS
    foldable = False

    def _terms(self) -> tuple[list[str], str]:
        """Split the equation into the operands' terms and the result's. An ellipsis becomes "."."""
        equation = self.equation.replace(" ", "")
        if not re.fullmatch(rf"{_TERM}(,{_TERM}){{,{_MOST_OPERANDS - 1}}}(->{_TERM})?", equation):
            raise OperandError(f"has the malformed equation {self.equation!r}")
        given, arrow, result = equation.replace("...", ".").partition("->")
        if not arrow:
            once = sorted(c for c, count in Counter(given).items() if c.isalpha() and count == 1)
            result = "." + "".join(once)
        if len(set(result)) < len(result) or not set(result) <= {".", *given}:
            raise OperandError(f"has a repeated or unknown label in the result of {equation!r}")
        return given.split(","), result

    def shape(self, *operands: TensorMeta) -> Shape:
        terms, result = self._terms()
        mismatch = OperandError(
            f"cannot apply {self.equation!r} to shapes {[x.shape for x in operands]}"
        )
        if len(terms) != len(operands):
            raise mismatch
        sizes: dict[str, Shape] = {".": ()}
        for term, operand in zip(terms, operands, strict=True):
            spare = operand.rank - len(term.replace(".", ""))
            if spare < 0 or (spare and "." not in term):
                raise mismatch
            rest, own = list(operand.shape), dict[str, Dim]()
            for label in term:
                dims = tuple(rest.pop(0) for _ in range(spare if label == "." else 1))
                if label != "." and differ(own.setdefault(label, dims[0]), dims[0]):
                    raise mismatch
                sizes[label] = broadcast(sizes.get(label, dims), dims)
        if sizes["."] and "." not in result:
            raise mismatch
        return tuple(dim for label in result for dim in sizes[label])

    def run(self, work: Workspace, out: Array, *operands: Array) -> None:
        np.einsum(self.equation.replace(" ", ""), *operands, out=out, optimize=len(operands) > 1)
