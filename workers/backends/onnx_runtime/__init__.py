"""The backend "onnxruntime". The compiler optimises the graph; workers use its weights in place.

Workers use only ``backend``, ``session``, ``state``, ``image``, ``engine``, ``provider`` and
``libraries``, which load no parser.
"""
