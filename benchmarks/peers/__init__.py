"""Trilane beside Triton and mosec, on loopback, in alternating windows."""
