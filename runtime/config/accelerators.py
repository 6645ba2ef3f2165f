"""The tables ``[accelerator.NAME]`` of the settings."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from trilane.runtime.errors import InvalidArgumentError

MAX_SLOTS = 64
_PROVIDER_EXAMPLES = {"onnxruntime": "CUDAExecutionProvider", "litert": "libedgetpu.so.1"}
ENGINES = tuple(_PROVIDER_EXAMPLES)
_NO_BACKENDS = "auto", "core", "python"


class Accelerator(msgspec.Struct, frozen=True, kw_only=True):
    """One accelerator. ``provider`` is an execution provider's name, or a delegate's library."""

    backend: str
    provider: str | None = None
    options: dict[str, Any] = {}
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)] | None = None
    auto: bool = False
    partial: bool = False
    library: str | None = None

    def check(self, name: str) -> None:
        """Raise if the keys do not go together, or with the table's name."""
        key = f"accelerator.{name}"
        if name in (*_NO_BACKENDS, *ENGINES):
            raise InvalidArgumentError(
                f"bad setting {key!r}: the name {name!r} is taken. Choose another, such as 'gpu'."
            )
        if self.backend in _NO_BACKENDS:
            raise InvalidArgumentError(
                f"bad setting '{key}.backend': {self.backend!r} drives no accelerator. "
                "Give 'onnxruntime', 'litert' or the name of a plug-in."
            )
        if self.backend in ENGINES and not self.provider:
            raise InvalidArgumentError(
                f"the setting '{key}.provider' is missing. {self.backend} needs one, such as "
                f"{_PROVIDER_EXAMPLES[self.backend]!r}."
            )
        if self.library is not None and self.backend != "onnxruntime":
            raise InvalidArgumentError(
                f"bad setting '{key}.library': only onnxruntime takes one. "
                "A delegate's library is its 'provider'."
            )
        for option, value in self.options.items():
            is_number = isinstance(value, int | float) and abs(value) < 2**63
            if not (is_number or isinstance(value, str)):
                raise InvalidArgumentError(
                    f"bad setting '{key}.options.{option}': expected text, a boolean or a number "
                    f"below 2**63, got {value!r:.200}. Put anything else in quotes."
                )

    def options_as_text(self) -> dict[str, str]:
        """Return the options as the engines take them. A boolean is "true" or "false"."""
        options = self.options.items()
        return {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in options}
