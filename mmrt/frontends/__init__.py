"""One folder for each graph format, from a package to nodes, signatures and names."""
