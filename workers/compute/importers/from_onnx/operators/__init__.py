"""The translators of ONNX's own operators, by family."""
