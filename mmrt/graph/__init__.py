"""Graphs as plain nodes, whatever format they came from."""
