"""The kernel for rotary position embeddings."""

from __future__ import annotations

from trilane.workers.compute.native.kernels.base import kernel
from trilane.workers.compute.native.vector.control import Extent, loop
from trilane.workers.compute.native.vector.memory import argument, pointer
from trilane.workers.compute.native.vector.values import FLOAT, vector_of


@kernel
def rotate(interleaved: bool, columns: Extent) -> None:
    """Rotate rows, which have twice ``columns`` features unless the pairs are interleaved."""
    half = argument(columns.name)
    for row in loop(0, argument("rows")):
        out, x, cos, sin = (
            pointer(name, FLOAT) + row * argument(f"{name}_step")
            for name in ("out", "x", "cos", "sin")
        )
        for span in columns.spans():
            a = x[span]
            if interleaved:
                signs = vector_of([-1, 1] * (span.lanes // 2), FLOAT)
                turned = a.pick(lane ^ 1 for lane in range(span.lanes)) * signs
                out[span] = a * cos[span] + turned * sin[span]
            else:
                b = (x + half)[span]
                out[span] = a * cos[span] - b * sin[span]
                (out + half)[span] = b * (cos + half)[span] + a * (sin + half)[span]
