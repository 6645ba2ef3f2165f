"""A 30 fps camera at HIGH, beside a batch job that fills every core at LOW.

    python examples/camera.py [--seconds 5]

The frames are noise and the networks are untrained, so that nothing has to be downloaded.
"""

from __future__ import annotations

import argparse
import itertools
import threading
import time

import numpy as np

import trilane

FPS = 30


def network(size: int, width: int, depth: int) -> trilane.Graph:
    chance, graph = np.random.default_rng(0), trilane.Graph()
    x, channels = graph.input("image", (1, size, size, 3)), 3
    for layer in range(depth):
        weights = chance.normal(0, 0.05, (width, 3, 3, channels)).astype(np.float32)
        x = graph.conv(x, weights, stride=2 if layer < 2 else 1, padding="same", activation="relu")
        channels = width
    graph.output("features", graph.mean(x, [1, 2]))
    return graph


def reindex(model: trilane.Model, stop: threading.Event, results: list[trilane.Result]) -> None:
    pictures = itertools.repeat(np.ones(model.inputs[0].shape or (), np.float32))
    results += itertools.takewhile(lambda _: not stop.is_set(), model.map(pictures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    count, chance = round(parser.parse_args().seconds * FPS), np.random.default_rng(0)

    with (
        trilane.embedded(name="camera") as camera,
        trilane.connect(camera.address, name="batch") as batch,
    ):
        detector = camera.load(network(160, 32, 6), priority="high", timeout_ms=100)
        indexer = batch.load(network(448, 64, 12), priority="low")
        stop, indexed, jobs = threading.Event(), list[trilane.Result](), []
        background = threading.Thread(target=reindex, args=(indexer, stop, indexed))
        background.start()

        # If the detector falls behind, the newest frame replaces the one that waits.
        with detector.stream(mode=trilane.DropMode.DROP_OLD) as stream:
            started = time.monotonic()
            for number in range(count):
                time.sleep(max(started + number / FPS - time.monotonic(), 0))
                jobs.append(stream.push(chance.random((1, 160, 160, 3), np.float32), tag=number))
        stop.set()
        background.join()

    times_ms = [job.result().total_ms for job in jobs if not job.exception()]
    dropped = sum(isinstance(job.exception(), trilane.DroppedError) for job in jobs)
    late = sum(isinstance(job.exception(), TimeoutError) for job in jobs)
    print(f"{count} frames: {len(times_ms)} answered, {dropped} dropped, {late} late.")
    if times_ms:
        print(f"They took {np.median(times_ms):.1f} ms at the median, {max(times_ms):.1f} at most.")
    suspended = sum(result.preemptions > 0 for result in indexed)
    print(f"Meanwhile the batch job did {len(indexed)} pictures, {suspended} suspended on the way.")


if __name__ == "__main__":
    main()
