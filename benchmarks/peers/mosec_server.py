"""mosec's side, with workers of its own for each route. It takes mosec's flags."""

import os

import numpy as np
from mosec import Runtime, Server, Worker
from work import timed

CORES = len(os.sched_getaffinity(0))


class Identity(Worker):
    def deserialize(self, data: bytes) -> np.ndarray:
        return np.frombuffer(data, np.float32)

    def forward(self, data: np.ndarray) -> np.ndarray:
        return data

    def serialize(self, data: np.ndarray) -> bytes:
        return data.tobytes()


class Work(Identity):
    def forward(self, data: np.ndarray) -> np.ndarray:
        return np.float32(timed(int(data[0])))


class Niced(Work):
    def __init__(self) -> None:
        super().__init__()
        os.nice(19)


if __name__ == "__main__":
    server = Server()
    server.register_runtime(
        {
            "/identity_one": [Runtime(Identity, num=1)],
            "/identity_each": [Runtime(Identity, num=CORES)],
            "/identity_batched": [Runtime(Identity, num=1, max_batch_size=4, max_wait_time=1)],
            "/work": [Runtime(Work, num=CORES)],
            "/niced": [Runtime(Niced, num=CORES)],
        }
    )
    server.run()
