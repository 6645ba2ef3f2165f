"""The processes that compile and run models."""
