"""The detector that Frigate, a camera recorder, reaches over ZeroMQ. It is built on ``aio``.

``server`` answers the messages that ``messages`` reads, on the socket that ``listener`` binds.
``detector`` keeps the model loaded, ``frames`` makes its input, and ``boxes`` decodes its outputs.
"""
