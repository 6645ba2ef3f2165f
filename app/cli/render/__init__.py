"""How the commands show things: tables, JSON, progress bars, ``top``'s screen, plots and traces.

It may import ``cli.files``, the clients and ``runtime``, but no command.
"""
