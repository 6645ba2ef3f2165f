"""How much finishes under overload, and how long a lone request takes beside a busy program."""
