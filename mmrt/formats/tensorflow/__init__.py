"""TensorFlow's files: frozen graphs, memmapped packages, checkpoints and SavedModels."""
