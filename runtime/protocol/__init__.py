"""The messages between Trilane's processes, and the channel that carries them.

It may import ``runtime.system``, and the errors, constraints and text of ``runtime``.

To add a message:

1. Subclass ``Message``: in ``client.py`` if a client sends or reads it, or else in ``worker.py``.
   Its name in lower case is its tag on the wire. Pin ``tag="..."`` before renaming it.
2. Add it to the union for its route at the end of that file, or no decoder will accept it.
3. Handle it where that union is matched. A descriptor travels beside it: see ``Channel.send``.
4. If it is in ``client.py``, describe it in docs/protocol.md.

To add a field, append it with a default, so that the messages of older clients still decode.
tests/compatibility fails if a released message no longer reads the same.
"""
