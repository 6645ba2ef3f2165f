"""The plain records into which a TFLite file is parsed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from trilane.runtime.tensors import Array


class Level(NamedTuple):
    """One level of a sparse tensor's tree.

    Each entry of the level above has ``size`` children if this level is dense. Otherwise entry i
    has those at ``indices[segments[i] : segments[i + 1]]``.
    """

    size: int
    segments: Array | None = None
    indices: Array | None = None


class Sparsity(NamedTuple):
    """How a sparse tensor is stored. Axes past its rank count within blocks of ``blocked`` axes."""

    order: list[int]
    blocked: list[int]
    levels: list[Level]


class Blocks(NamedTuple):
    """Blockwise quantisation: the tensor of this index has a scale for each ``size`` weights."""

    scales: int
    size: int


@dataclass
class FileTensor:
    """A tensor as the file declares it. ``data`` holds the elements of a constant."""

    name: str
    type: str
    shape: list[int]
    signature: list[int]
    """The same as ``shape``, but with -1 for each dynamic size."""
    data: memoryview | None
    scales: list[float]
    zero_points: list[int]
    axis: int
    is_variable: bool
    sparsity: Sparsity | None
    blocks: Blocks | None
    unsupported: str | None
    """A feature of the tensor that the core cannot read, if it has one."""


@dataclass
class FileOperator:
    """An operator as the file has it. Its inputs and outputs are indices of tensors."""

    name: str
    version: int
    inputs: list[int]
    outputs: list[int]
    intermediates: list[int]
    """Tensors without elements, which hold the quant of values within the operator."""
    options: dict[str, Any]
    non_default: set[str]
    """The options that are not at their defaults. A translator removes those that it reads."""
    custom_options: memoryview | None

    def callees(self) -> list[int]:
        """List the subgraphs that the operator calls."""
        return [index for name, index in self.options.items() if name.endswith("SubgraphIndex")]


@dataclass
class Subgraph:
    """A list of operators in the order in which they run, with tensors of its own."""

    index: int
    tensors: list[FileTensor]
    operators: list[FileOperator]
    inputs: list[int]
    outputs: list[int]

    def tensor_name(self, index: int) -> str:
        name = self.tensors[index].name
        return name if name and name.isprintable() else f"tensor {index}"

    def node_name(self, number: int) -> str:
        """Name a node after its first output, since the format gives nodes no names."""
        outputs = self.operators[number].outputs
        name = self.tensor_name(outputs[0]) if outputs else f"#{number}"
        return f"subgraph {self.index}/{name}" if self.index else name


@dataclass
class File:
    """The subgraphs that a run can reach, by their indices, and the first one's signatures."""

    subgraphs: dict[int, Subgraph]
    input_aliases: list[tuple[str, int]]
    """The names that signatures give to the main subgraph's inputs, each with a tensor's index."""
    output_aliases: list[tuple[str, int]]
    size: int

    @property
    def main(self) -> Subgraph:
        return self.subgraphs[0]


def custom_name(name: str) -> str:
    return f"custom operator '{name}'"
