"""TensorFlow graphs and SavedModels."""
