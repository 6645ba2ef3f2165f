"""onnxruntime, an oracle here, reports its use to its maker unless it is told not to."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
