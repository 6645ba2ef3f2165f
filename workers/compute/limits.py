"""The limits of the compute core. Each sits well above what real models need."""

MIB = 1 << 20

MAX_RANK = 16
MAX_ELEMENTS = 1 << 36
"""The most elements of one tensor, leaving its dimensions of size 0 out of the product."""
MAX_NODES = 100_000
MAX_READ_NODES = 3 * MAX_NODES
"""The most nodes that an importer reads, with functions expanded and loops' bodies read again."""
MAX_DEPTH = 64
"""How deeply graphs and functions together may nest."""
MAX_LIST = 4096
"""The most sizes or axes that one operand may list."""
MAX_WINDOW = 1 << 16
"""The largest kernel size, stride, dilation or padding."""

MAX_RUN_BYTES = 4096 * MIB
"""The limit on a run's live tensors, and separately on one step's scratch space."""
KEPT_BYTES = 32 * MIB
"""The most memory that an arena keeps between runs."""
SMALL_PLAN_BYTES = 8 * MIB
"""Trimming spares a model's latest plans of up to this size, and the memory that they use."""
SPARED_PLANS = 4
MAX_PLANS = 48
"""How many plans are cached for each stage of a model."""
MAX_REVISERS = 4
"""How many of those can be revised. Sessions whose caches differ much in length each need one."""
LEAST_ROOM_BYTES = 4096
"""A plan that can be revised lets a tensor grow by a quarter, or by this much if that is more."""
LEAST_OUTSIDE_BYTES = 4096
"""Smaller tensors of a session's state are copied, since that is quicker than pointing to them."""
MAX_TEMPLATE_BYTES = 256 << 10
"""A step's calls are kept for reuse by other steps if they and their lists take at most this."""

MAX_FOLDED_BYTES = 16 * MIB
"""The largest constant that the compiler computes, if it is larger than its operands."""
BUDGET_BYTES = 512 * MIB
BUDGET_PER_WEIGHT_BYTE = 8
"""The compiler may hold ``BUDGET_BYTES`` of constants, plus this many for each byte of weights.

Past that, it leaves the rest of the model unoptimised.
"""
MAX_SOURCES = 64
"""How many nodes of the model file one step remembers as its sources."""
MAX_PRECOMPUTED_ELEMENTS = 512
"""The largest result that is computed ahead of the run because its operands happen to be known."""
