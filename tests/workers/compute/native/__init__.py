"""Property tests of the native kernels.

``cases`` draws small random graphs. ``checking`` compiles each one, runs it with every tensor
against a guard page, and compares the results with the numpy kernels'. ``machines`` lists the
instruction sets, and how each is run here.

Set TRILANE_TEST_SEEDS to a number to draw that many times as many graphs.
"""
