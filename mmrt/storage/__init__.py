"""Packages on disk: the index, TensorFlow's directory, the writer, and the file system over them."""
