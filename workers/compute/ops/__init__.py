"""The operators. Importing this package registers all of them in ``base.OPERATORS``."""

from trilane.workers.compute.ops import (  # noqa: F401
    activations,
    attention,
    conv,
    elementwise,
    matmul,
    movement,
    normalisation,
    pool,
    reductions,
    views,
    winograd,
    winograd_rows,
)
