"""The importer of TFLite files.

``parser`` and ``options`` read the flatbuffer into the records of ``file``, and ``weights`` decodes
its constants. ``ports`` names a model's inputs and outputs, for LiteRT too. ``model`` and ``walk``
go through the subgraphs, and show each operator as a ``node`` to its translator in ``operators``.
Translators call the methods of the ``builder``'s graph, which handle quantisation. ``scope``
follows the variables meanwhile, and ``state`` makes them hidden inputs and outputs. Before all
that, ``signatures`` can change which subgraph is the file's first.
"""
