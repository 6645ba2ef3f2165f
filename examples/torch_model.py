"""A PyTorch module with priorities, preemption and timeouts.

    pip install torch && python examples/torch_model.py

Or, from this folder, for every app on the machine: `trilane serve --model net=torch_model:make`.
"""

from __future__ import annotations

import numpy as np

import trilane
from trilane import TensorSpec
from trilane.backend import Function


def make() -> Function:
    import torch

    torch.manual_seed(0)  # each worker builds its own; a real model would load its weights here
    layers = [torch.nn.Linear(1024, 1024) for _ in range(8)]
    net = torch.nn.Sequential(*layers, torch.nn.Linear(1024, 10)).eval().requires_grad_(False)
    x, y = TensorSpec("x", [None, 1024], "float32"), TensorSpec("y", [None, 10], "float32")
    return Function(lambda rows: net(torch.tensor(rows)).numpy(), [x], [y])


if __name__ == "__main__":
    with trilane.embedded(cores=1, model={"net": "torch_model:make"}) as client:
        model = client.model("net", warm=["low", "high"])
        batch = model.submit(np.ones((8192, 1024), np.float32), priority="low", timeout_ms=None)
        while not (batch.running() or batch.done()):
            pass
        urgent = model.run(np.ones((1, 1024), np.float32), priority="high")
        print(f"One urgent row took {urgent.total_ms:.1f} ms.")
        result = batch.result()
        print(f"The batch took {result.total_ms:.0f} ms, with {result.preemptions} preemption.")
