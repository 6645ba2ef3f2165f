"""What the core refuses to exceed. Each limit sits well above what real models need."""

MIB = 1 << 20

MAX_RANK = 16
MAX_ELEMENTS = 1 << 36
"""Of any one tensor, leaving out its dimensions of size 0."""
MAX_NODES = 100_000
MAX_LIST = 4096
"""Of the sizes or axes in one operand."""
MAX_WINDOW = 1 << 16
"""Of a kernel size, stride, dilation or padding."""

MAX_RUN_BYTES = 4096 * MIB
"""The tensors that are live at once in one run; again, one step's scratch space."""
KEPT_BYTES = 32 * MIB
"""The most that an arena holds on to between runs."""
MAX_PLANS = 48
"""Cached for each stage of a model."""

MAX_FOLDED_BYTES = 16 * MIB
"""Of a constant computed by the compiler, unless it is no larger than its operands."""
BUDGET_BYTES = 512 * MIB
BUDGET_PER_WEIGHT_BYTE = 8
"""Together, the bytes of the constants that the compiler may hold. Past that it stops."""
MAX_SOURCES = 64
"""Of the source nodes that one step remembers."""
MAX_PRECOMPUTED_ELEMENTS = 512
"""Of a result that is computed along with the shapes, because its operands happen to be known."""
