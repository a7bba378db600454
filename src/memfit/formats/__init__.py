"""One module a file format, each to or from a `Log`."""
