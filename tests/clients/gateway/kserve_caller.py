"""Makes calls with KServe's clients, in KServe's own environment. See test_kserve.py.

Each line of input is a call in JSON, and each line of output what it gave or raised.
"""

import asyncio
import json
import sys

import grpc
import httpx
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput
from kserve.utils.numpy_codec import to_np_dtype


def input_of(name, datatype, shape, data, raw):
    """A list goes as JSON or as typed contents, and an array as raw bytes."""
    tensor = InferInput(name, shape, datatype, None if raw else data)
    if raw:
        tensor.set_data_from_numpy(np.array(data, to_np_dtype(datatype)).reshape(shape))
    return tensor


def request_of(model, inputs, outputs=(), parameters=None):
    return InferRequest(
        model,
        [input_of(**tensor) for tensor in inputs],
        request_id="mine",
        parameters=parameters,
        request_outputs=[RequestedOutput(name) for name in outputs],
    )


def described(response):
    arrays = {output.name: output.as_numpy() for output in response.outputs}
    outputs = {name: [x.dtype.name, x.tolist()] for name, x in arrays.items()}
    priority = response.parameters["priority"]
    priority = getattr(priority, "int64_param", priority)
    return {"id": response.id, "model": response.model_name, "priority": priority, **outputs}


async def over_http(port, method, headers, **arguments):
    url = f"http://127.0.0.1:{port}"
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        if method != "infer":
            return await getattr(client, method)(url, headers=headers, **arguments)
        request = request_of(**arguments)
        return described(await client.infer(url, request, request.model_name, headers))


async def over_grpc(port, method, headers, **arguments):
    headers = list(headers.items())
    async with InferenceGRPCClient(f"127.0.0.1:{port}") as client:
        if method != "infer":
            return await getattr(client, method)(headers=headers, **arguments)
        return described(await client.infer(request_of(**arguments), headers=headers))


async def main(answers):
    for line in sys.stdin:
        call = json.loads(line)
        try:
            answer = await {"http": over_http, "grpc": over_grpc}[call.pop("transport")](**call)
        except httpx.HTTPStatusError as error:
            answer = {"status": error.response.status_code, "error": str(error)}
        except grpc.RpcError as error:
            answer = {"status": error.code().name, "error": error.details()}
        except Exception as error:
            answer = {"status": "the client failed", "error": repr(error)}
        print(json.dumps(answer, default=bytes.decode), file=answers, flush=True)


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    asyncio.run(main(answers))
