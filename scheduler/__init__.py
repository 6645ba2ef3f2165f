"""The scheduling policy, and the broker that carries it out."""
