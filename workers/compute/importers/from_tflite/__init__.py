"""TFLite files, which are read into a ``Graph``."""
