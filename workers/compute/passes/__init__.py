"""The compiler's rewrites of a graph."""
