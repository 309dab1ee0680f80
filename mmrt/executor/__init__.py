"""Checks and runs bytecode, and runs the plans that hold it."""
