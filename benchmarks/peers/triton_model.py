"""Each of Triton's models, for its Python backend. The model's name says what it does."""

import os

import numpy as np
import triton_python_backend_utils as triton
from work import timed


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self.echoes = arguments["model_name"].startswith("identity")
        if arguments["model_name"] == "niced":
            os.nice(19)

    def execute(self, requests: list[object]) -> list[object]:
        responses = []
        for request in requests:
            x = triton.get_input_tensor_by_name(request, "x").as_numpy()
            y = x if self.echoes else np.float32([timed(int(x[0, 0]))])
            responses.append(triton.InferenceResponse([triton.Tensor("y", y)]))
        return responses
