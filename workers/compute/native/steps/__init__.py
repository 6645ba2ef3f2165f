"""The operators of a compiled model that run as native code.

Each one schedules its kernels for given tensors: it cuts the work into blocks that suit the caches,
and records a call for each in a table. Their class names and fields are stored in images. Workers
import this package, so it may import ``ops``, ``table``, ``target`` and ``loader``, but nothing
that generates code.
"""

from trilane.workers.compute.native.steps import (  # noqa: F401
    attention,
    bands,
    blockwise,
    copies,
    elementwise,
    gathering,
    layers,
    lines,
    products,
    recurrent,
    warping,
    windows,
    winograd,
)
