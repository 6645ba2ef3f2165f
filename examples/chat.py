"""A small language model writes at LOW, token by token, while a camera at HIGH interrupts it.

    python3 -m venv exporter
    exporter/bin/pip install onnxruntime-genai onnx-ir torch transformers
    exporter/bin/python -m onnxruntime_genai.models.builder -p int4 -e cpu -o smollm \\
        -m HuggingFaceTB/SmolLM2-135M-Instruct --extra_options hf_token=false
    pip install ".[examples]"
    python examples/chat.py smollm/model.onnx "Why is the sky blue?" "And at sunset?"

The first three commands export the model. They have a venv of their own, because transformers needs
an older tokenizers than the examples do. Any ONNX decoder will do whose cache goes from outputs
``present.*`` to inputs ``past_key_values.*``. A session keeps that cache in shared memory, so a
step sends only its tokens.
"""

from __future__ import annotations

import argparse
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from camera import FPS, network
from tokenizers import Tokenizer

import trilane

END = "<|im_end|>"
TURN = f"<|im_start|>user\n{{}}{END}\n<|im_start|>assistant\n"
"""A question, as SmolLM2 and Qwen expect it. A model without those tokens just continues a text."""


class Chat:
    def __init__(self, model: trilane.Model, tokenizer_file: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(tokenizer_file)).compile()
        self._end = self._tokenizer.token_to_id(END)
        state, empty = {}, {}
        for present in (spec for spec in model.outputs if spec.name.startswith("present")):
            state[present.name] = past = present.name.replace("present", "past_key_values")
            batch, *others = present.shape or ()
            empty[past] = np.zeros([batch or 1, *(size or 0 for size in others)], present.dtype)
        self._session = model.session(state=state, initial=empty)
        self._unread: list[int] = []
        self.length = self.written = self.suspended = 0

    def answer(self, question: str, most_tokens: int) -> Iterator[str]:
        """Yield the answer piece by piece. The session remembers the earlier ones."""
        text = question if self._end is None else "\n" * bool(self.length) + TURN.format(question)
        self._unread += self._tokenizer.encode(text).ids
        pieces = self._tokenizer.decode_stream(skip_special_tokens=True)
        for _ in range(most_tokens):
            self._unread = [token := self._next_token()]
            if token == self._end:
                return
            yield pieces.step(token) or ""
        self._unread += [] if self._end is None else [self._end]

    def _next_token(self) -> int:
        total = self.length + len(self._unread)
        inputs = {
            "input_ids": np.array([self._unread]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(self.length, total)[None],
        }
        result = self._session.run({spec.name: inputs[spec.name] for spec in self._session.inputs})
        self.length, self.written = total, self.written + 1
        self.suspended += result.preemptions > 0
        return int(result["logits"][0, -1].argmax())


def film(detector: trilane.Model, stop: threading.Event) -> list[float]:
    """Send frames until told to stop, and return how many milliseconds each took."""
    frame = np.ones(detector.inputs[0].shape or (), np.float32)
    times_ms = [detector.run(frame).total_ms]
    while not stop.wait(1 / FPS):
        times_ms.append(detector.run(frame).total_ms)
    return times_ms


def main() -> None:
    parser = argparse.ArgumentParser(description="Stream a language model beside a camera.")
    parser.add_argument("model", type=Path, help="an ONNX decoder")
    parser.add_argument("questions", nargs="*", default=["Why is the sky blue?"])
    parser.add_argument("--tokenizer", type=Path, help="default: tokenizer.json beside the model")
    parser.add_argument("--tokens", type=int, default=200, help="the most in one answer")
    arguments = parser.parse_args()
    tokenizer_file = arguments.tokenizer or arguments.model.with_name("tokenizer.json")
    for file in (arguments.model, tokenizer_file):
        if not file.is_file():
            parser.error(f"there is no file {file}")

    # On one core, every frame has to suspend the language model.
    with (
        ThreadPoolExecutor(1) as background,
        trilane.embedded(name="chat", cores=1, low_yields=False) as client,
    ):
        chat = Chat(client.load(arguments.model, priority="low", timeout_ms=None), tokenizer_file)
        detector = client.load(network(160, 32, 6), priority="high", timeout_ms=None)
        camera = background.submit(film, detector, stop := threading.Event())
        try:
            for question in arguments.questions:
                print(f"> {question}")
                for piece in chat.answer(question, arguments.tokens):
                    print(piece, end="", flush=True)
                print("\n")
        finally:
            stop.set()
        times_ms = camera.result()
    print(f"Wrote {chat.written} tokens, of which {chat.suspended} were suspended on the way.")
    print(f"{len(times_ms)} frames took {np.median(times_ms):.1f} ms at the median, ", end="")
    print(f"{max(times_ms):.1f} at most.")


if __name__ == "__main__":
    main()
