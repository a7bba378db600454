"""memfit inside other tools, one module for each."""
