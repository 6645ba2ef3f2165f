"""Translators for the domain com.microsoft, which onnxruntime's optimisers and quantisers emit."""
