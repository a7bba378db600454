"""memfit inside other tools. Each module imports its tool, and nothing else does."""
