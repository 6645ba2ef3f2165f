"""Converting tensors between the layout and type that a caller wants and those of the model.

The compiler uses ``signature`` and the worker ``tensors`` and ``packing``. It imports only
``runtime``.
"""
