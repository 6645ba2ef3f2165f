"""The messages between Trilane's processes, and the channel that carries them.

It may import ``runtime.system``, and the errors, constraints and text of ``runtime``.

To add a message, subclass ``Message``, and add it to the union for its route at the end of its
file. Its name in lower case is its tag on the wire, so pin ``tag="..."`` before renaming it. A
descriptor travels beside it: see ``Channel.send``. The rest depends on its direction.

From a client (``client.py``): send it from ``clients.transport.connection``, and give it a public
method in ``clients.base``. Handle it in ``Broker.on_control`` or ``Broker.on_request``, which
otherwise refuse it as being on the wrong route. A ``ModelQuery`` is also a compiler's ``Task``.
Describe it in docs/protocol.md. An older daemon disconnects a client that sends it, so add a
capability to ``CAPABILITIES``, and send it only to a daemon whose ``Welcome`` lists that.

To a client (``client.py``): give it a branch in that connection's ``deliver``. An older client
cannot decode it, so send it only in answer to something new, or to one whose ``Hello`` lists it.

To a worker (``worker.py``): handle it in ``Worker._handle``, in ``workers.execution.worker``. One
that arrives during a run waits for its end. Send it from ``scheduler.processes.workers``:

- If the pool need not know of it, call that from the broker, as ``Broker._trim`` does.
- If the pool sends it and it has no answer, add it to ``Send`` in ``scheduler.pool.events``.
- If it changes the worker's state, follow ``Load`` and ``Loaded``: an action and an event there,
  rows in ``TRANSITIONS``, handlers in ``Pool`` and ``WorkerProcesses``, and the simulated worker in
  tests/scheduler/simulation/world.py.

To add a field, append it with a default, so that the messages of older clients still decode. An
older daemon ignores it, so a user's option needs a capability too: see ``Connection.require``.
tests/compatibility fails if a released message no longer reads the same.
"""
