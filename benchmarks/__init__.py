"""The benchmarks behind docs/performance.md. They may import Trilane and ``tests.support``.

Run each from the checkout's root, as ``python -m benchmarks.NAME``.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
