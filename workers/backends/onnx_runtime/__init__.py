"""The backend "onnxruntime". The compiler optimises the graph; workers use its weights in place.

Workers use only ``backend``, ``session``, ``image`` and ``engine``, which load no parser.
"""
