"""What the benchmarks share: timing in alternating windows, rival engines, and reports."""
