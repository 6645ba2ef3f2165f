"""What clients, broker and workers share."""

VERSION = "0.1.0"
