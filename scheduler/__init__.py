"""The broker process, which decides what runs where and makes it so.

``dispatcher``, ``policy``, ``pool`` and ``cores`` decide, without I/O. ``broker`` and the other
packages carry the decisions out. It imports ``runtime``, and neither numpy nor a model parser.
"""
