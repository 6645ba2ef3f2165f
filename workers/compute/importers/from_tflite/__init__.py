"""The importer of TFLite files.

``file`` parses the flatbuffer, ``model`` walks it, and ``node`` is what a translator sees.
Translators call the methods of the ``builder``'s graph, which handle quantisation.
"""
