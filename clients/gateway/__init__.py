"""The HTTP gateway, which serves the Open Inference Protocol to programs in other languages.

It is built on ``aio``, and is the only package that may import Starlette and uvicorn.
"""
