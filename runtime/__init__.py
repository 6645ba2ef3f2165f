"""What the clients, the broker and the workers share: errors, settings, messages and shared memory.

It imports no other part of Trilane. The broker must stay free of numpy, so it does not import
``tensors`` or ``npubin``.
"""

VERSION = "0.1.0"
