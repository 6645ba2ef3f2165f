"""``trilane.Graph``, which builds a model from channels-last operators, float or quantised.

``graph`` has the public class. Its operators are the methods in ``arithmetic``, ``movement``,
``recurrences``, ``spatial`` and ``unary``. ``recorder`` checks and records each call, and
``lowering`` turns it into IR nodes. Clients import this package, so it may import ``ir`` and
``ops``, but no parser and no code generator.
"""
