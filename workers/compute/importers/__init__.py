"""Translators from model files into the core's ``IrGraph``.

``reading`` is the entry point. An importer only translates, and refuses at load whatever the core
cannot run. This is the core's top layer, so it may import any of the core's other packages, and the
parsers of ONNX and TFLite.
"""
