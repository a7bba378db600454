"""Turns a running program into a `Log`."""
