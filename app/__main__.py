"""``python -m trilane``."""

import sys

from trilane.cli import main

if __name__ == "__main__":
    sys.exit(main())
