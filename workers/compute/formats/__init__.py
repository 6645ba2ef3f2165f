"""The bytes of compiled models: the image, the file that holds one, and older versions of it."""
