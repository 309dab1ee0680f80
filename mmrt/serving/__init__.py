"""Serving a model whose file is replaced while requests run."""
