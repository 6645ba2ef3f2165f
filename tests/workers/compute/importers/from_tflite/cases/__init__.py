"""Tables of models of one TFLite operator each."""
