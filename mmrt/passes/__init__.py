"""Graph to graph: all that can be done before any input is known."""
