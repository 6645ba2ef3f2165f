"""Follows docs/tutorial.md as its reader would, against a daemon at a private address.

``python -m tests.app.tutorial`` prints what each step shows, and with ``--write`` also puts that
output into the page. The page itself is the script:

- "**terminal N**" turns to that terminal, and "**Ctrl-C**" stops the command that runs there.
- A ``python`` block is saved under the name that the text gives just before it.
- An ``sh`` block is a command for the terminal. Those before the first terminal install Trilane,
  and are skipped.
- A ``text`` block is what the terminal shows. If its first line is "…", earlier output is skipped.
  If its last line is, more output follows; otherwise the block has it all.
"""

import argparse
import contextlib
import os
import queue
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.support.daemon import TRILANE
from tests.support.waiting import PATIENCE_S

PAGE = Path(__file__).resolve().parents[2] / "docs" / "tutorial.md"
MORE = "…"

PROGRAMS = {"python": [sys.executable], "trilane": TRILANE}
STEP = re.compile(
    r"\*\*[Tt]erminal (?P<terminal>\d)\*\*|\*\*(?P<interrupt>Ctrl-C)\*\*"
    r"|`(?P<file>[\w.]+)`:\s+```python\n(?P<code>.*?)```"
    r"|```sh\n(?P<command>.*?)\n```|```text\n(?P<shown>.*?)\n```",
    re.DOTALL,
)


class Command:
    """A running command, whose stdout and stderr are read line by line as a terminal shows them."""

    def __init__(self, text, folder, address):
        program, *arguments = shlex.split(text)
        self.text = text
        self.process = subprocess.Popen(
            [*PROGRAMS[program], *arguments],
            cwd=folder,
            env=os.environ | {"TRILANE_ADDRESS": address, "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._printed = []
        self._may_print_more = False
        self._unread = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def __str__(self):
        return "".join([f"$ {self.text}\n", *self._printed])

    def _read(self):
        with self.process.stdout as output:
            for line in output:
                self._printed.append(line)
                self._unread.put(line.rstrip())
        self._unread.put(None)  # This marks the end of the output.

    def look(self, shown):
        """Return the command's next lines, in the form of the page's block ``shown``."""
        lines = shown.splitlines()
        skipped, continued = lines[0] == MORE, lines[-1] == MORE
        while skipped and not self._unread.empty():
            self._unread.get()
        seen = []
        while len(seen) < len(lines) - skipped - continued:
            seen.append(self._unread.get(timeout=2 * PATIENCE_S))
            assert seen[-1] is not None, f"ended early: {self}"
        self._may_print_more = continued
        return "\n".join([MORE] * skipped + seen + [MORE] * continued)

    def finish(self):
        """Wait for the end. The exit status must be 1 if trilane printed an error, and else 0."""
        status = self.process.wait(PATIENCE_S)
        self._reader.join()
        failed = any(line.startswith("trilane: ") for line in self._printed)
        assert status == int(failed) and "Traceback" not in str(self), str(self)
        assert self._may_print_more or self._unread.get() is None, f"printed more: {self}"

    def kill(self):
        self.process.kill()
        self.process.wait()


def follow(page):
    """Do what the page says. Yield each ``text`` block's match, its command and the real output."""
    with contextlib.ExitStack() as stack:
        # Not pytest's folders, whose paths are too long for sockets.
        address = stack.enter_context(tempfile.TemporaryDirectory(prefix="trilane-", dir="/tmp"))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        commands, terminal = {}, None
        for step in STEP.finditer(page):
            if step["terminal"]:
                terminal = step["terminal"]
            elif step["interrupt"]:
                commands[terminal].process.send_signal(signal.SIGINT)
                commands.pop(terminal).finish()
            elif step["file"]:
                (folder / step["file"]).write_text(step["code"])
            elif step["shown"]:
                yield step, commands[terminal].text, commands[terminal].look(step["shown"])
            elif terminal:
                if terminal in commands:
                    commands[terminal].finish()
                commands[terminal] = Command(step["command"], folder, address)
                stack.callback(commands[terminal].kill)
        for command in commands.values():
            command.finish()


def main():
    parser = argparse.ArgumentParser(description="Follow docs/tutorial.md, and print the output.")
    parser.add_argument("--write", action="store_true", help="put the output into the page")
    write, page = parser.parse_args().write, PAGE.read_text()
    pieces, end = [], 0
    # A shell starts background jobs with SIGINT ignored, which the commands would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CACHE_DIRECTORY"] = cache
        for step, command, output in follow(page):
            print(f"$ {command}\n{output}\n", flush=True)
            pieces += [page[end : step.start("shown")], output]
            end = step.end("shown")
    if write:
        PAGE.write_text("".join(pieces) + page[end:])


if __name__ == "__main__":
    main()
