"""The bodies of OpenAI's embeddings API: its requests, answers, list of models and errors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
import numpy as np

from trilane.runtime.errors import InvalidArgumentError, OperationFailedError
from trilane.runtime.tensors import Array, TensorSpec, fits, type_name

_MAX_TEXTS = 2048
"""OpenAI's limit for one request, to which its clients keep."""
_CODES = {401: "invalid_api_key", 404: "model_not_found"}


class Request(msgspec.Struct, forbid_unknown_fields=True):
    """A request for embeddings. ``user`` only labels its sender, and changes no answer."""

    model: str
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    user: str | None = None

    @property
    def texts(self) -> Sequence[object]:
        return [self.input] if isinstance(self.input, str) else self.input


_REQUEST = msgspec.json.Decoder(Request)


def decode(body: memoryview) -> Request:
    try:
        request = _REQUEST.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidArgumentError(f"the request's JSON is malformed: {error!s:.200}.") from None
    texts = request.texts
    if not set(map(type, texts)) <= {str}:
        raise InvalidArgumentError(
            "input must be text, and has tokens, which mean nothing to another model's tokenizer. "
            "In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False."
        )
    if not 0 < len(texts) <= _MAX_TEXTS:
        raise InvalidArgumentError(f"input needs 1 to {_MAX_TEXTS:,} texts, got {len(texts):,}.")
    if "" in texts:
        raise InvalidArgumentError(f"text {texts.index('')} of input is empty.")
    return request


def inputs_for(
    request: Request, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[str, Array]:
    """Make the model's input, or refuse a model that does not turn texts into vectors."""
    if not (len(inputs) == len(outputs) == 1 and _embeds(inputs[0], outputs[0])):
        raise InvalidArgumentError(
            f"{request.model!r} gives no embeddings. That needs one text input of shape (texts,) "
            "or (texts, 1) and one float output of shape (texts, width), but it takes "
            f"{_listed(inputs)} and gives {_listed(outputs)}."
        )
    (source,), (target,) = inputs, outputs
    _check_width(request, target.shape[1] if target.shape else None)
    texts = np.array(request.texts, object)
    return {source.name: texts[:, None] if len(source.shape or ()) == 2 else texts}


def _embeds(source: TensorSpec, target: TensorSpec) -> bool:
    is_column = source.shape is None or (
        bool(source.shape) and (len(source.shape) == 1 or fits(source.shape[1:], (1,)))
    )
    is_matrix = target.shape is None or len(target.shape) == 2
    return bool(source.element) and is_column and target.dtype.kind == "f" and is_matrix


def _listed(specs: Sequence[TensorSpec]) -> str:
    described = (f"{spec.name!r} ({type_name(spec)}, {spec.shape})" for spec in specs)
    return ", ".join(described) or "no declared tensors"


def _check_width(request: Request, width: int | None) -> None:
    """Refuse other ``dimensions``: only a model trained for it keeps its meaning when cut short."""
    if width is not None and request.dimensions not in (None, width):
        raise InvalidArgumentError(
            f"{request.model!r} gives {width} dimensions, and was asked for {request.dimensions}. "
            "Leave dimensions out."
        )


def encode(request: Request, vectors: Array) -> bytes:
    """Make the answer. Its usage is 0, since only the model knows what its tokens are."""
    if vectors.ndim != 2 or len(vectors) != len(request.texts):
        raise OperationFailedError(
            f"{request.model!r} gave the shape {vectors.shape} for {len(request.texts):,} texts, "
            "which is not one vector for each."
        )
    _check_width(request, vectors.shape[1])
    with np.errstate(over="ignore"):
        vectors = np.ascontiguousarray(vectors, "<f4")
    if not np.isfinite(vectors).all():
        raise OperationFailedError(f"{request.model!r} gave a vector that is not finite.")
    rows = map(bytes, vectors) if request.encoding_format == "base64" else vectors.tolist()
    data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)]
    usage = {"prompt_tokens": 0, "total_tokens": 0}
    answer = {"object": "list", "model": request.model, "data": data, "usage": usage}
    return msgspec.json.encode(answer)  # which writes bytes as base64


def list_models(names: Iterable[str]) -> bytes:
    return msgspec.json.encode({"object": "list", "data": list(map(_model, names))})


def describe_model(name: str) -> bytes:
    return msgspec.json.encode(_model(name))


def _model(name: str) -> dict[str, object]:
    return {"object": "model", "id": name, "created": 0, "owned_by": "trilane"}


def explain(status: int, message: str) -> bytes:
    """Make the body of an error."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": kind, "param": None, "code": _CODES.get(status)}
    return msgspec.json.encode({"error": error})
