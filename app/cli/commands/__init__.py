"""One module for each command. They may import ``cli.render`` and the helpers in ``cli``.

To add the command ``trilane NAME``:

1. In ``cli/parser.py``, add a row to the table in ``build_parser``: the name, a summary, and a
   function that adds its flags.
2. Write ``NAME.py`` here, with ``main(arguments: argparse.Namespace) -> int``, which returns the
   exit status. ``cli.main`` imports it by that name, and only when the command is run.
3. Raise a ``TrilaneError`` for what the user got wrong; it is printed as one line. Print the report
   with ``render.tables``, and anything else with ``render.text.note``.
4. List it in docs/daemon.md, and test it in tests/app/cli.

``devices.py`` is a short example.
"""
