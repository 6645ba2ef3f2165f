"""What a request gives back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import overload

import numpy as np
from numpy.typing import DTypeLike

from trilane.runtime.constraints import Priority
from trilane.runtime.errors import InvalidDataError
from trilane.runtime.tensors import Array, Outputs


@cache
def numbered_outputs(count: int) -> tuple[str, ...]:
    """Return the names of the outputs of a model that declares none."""
    return tuple(f"output_{index}" for index in range(count))


@dataclass(eq=False, repr=False, slots=True)
class Result(Outputs):
    """A request's outputs in the model's order, which can also be indexed by name or alias.

    ``queue_ms``, ``run_ms`` and ``paused_ms`` are how long the daemon had the request queued,
    running and suspended. ``total_ms`` runs from the call to the arrival of the answer. ``cores``
    is the most cores that the request held at once, which is 0 on an accelerator.
    ``batch_size`` is how many requests ran together, and ``run_ms`` is then the whole batch's.
    """

    _arrays: tuple[Array, ...]
    names: tuple[str, ...]
    id: int
    priority: Priority
    queue_ms: float
    run_ms: float
    paused_ms: float
    total_ms: float
    preemptions: int
    cores: int = 1
    _aliases: Mapping[str, int] | None = None
    batch_size: int = 1

    def __setstate__(self, state: tuple[None, dict[str, object]]) -> None:
        """Load a pickle, which lacks the last fields if an earlier release wrote it."""
        for name, value in {"cores": 1, "_aliases": None, "batch_size": 1, **state[1]}.items():
            setattr(self, name, value)

    @overload
    def __getitem__(self, key: int | str) -> Array: ...
    @overload
    def __getitem__(self, key: slice) -> tuple[Array, ...]: ...
    def __getitem__(self, key: int | str | slice) -> Array | tuple[Array, ...]:
        if not isinstance(key, str):
            return self._arrays[key]
        if key in self.names:
            return self._arrays[self.names.index(key)]
        if self._aliases and key in self._aliases:
            return self._arrays[self._aliases[key]]
        aliases = f", with the aliases {sorted(self._aliases)}" if self._aliases else ""
        raise KeyError(f"there is no output {key!r}; the outputs are {list(self.names)}{aliases}")

    def __len__(self) -> int:
        return len(self._arrays)

    def __iter__(self) -> Iterator[Array]:
        return iter(self._arrays)

    def __contains__(self, item: object) -> bool:
        """Whether that is the name or an alias of an output, or one of these very arrays."""
        if isinstance(item, str):
            return item in self.names or item in (self._aliases or ())
        return any(item is array for array in self)

    def as_dict(self) -> dict[str, Array]:
        return dict(zip(self.names, self._arrays, strict=True))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if len(self) != 1:
            raise InvalidDataError(
                f"this result has {len(self)} outputs, {list(self.names)}. "
                "Pick one with result[name] or result[index]."
            )
        return np.array(self._arrays[0], dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        outputs = ", ".join(f"{n}: {a.dtype}{list(a.shape)}" for n, a in self.as_dict().items())
        return f"<Result {self.id} ({outputs}), {self.priority.name}, {self.total_ms:.2f} ms>"
