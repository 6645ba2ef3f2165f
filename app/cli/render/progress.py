"""Progress bars on stderr."""

from rich.console import Console
from rich.progress import Progress, ProgressColumn


def progress_bar(*columns: ProgressColumn) -> Progress:
    """Make a bar that is drawn only on request. It is disabled where stderr is no terminal."""
    console = Console(stderr=True)
    hidden = not console.is_terminal
    return Progress(*columns, console=console, transient=True, auto_refresh=False, disable=hidden)
