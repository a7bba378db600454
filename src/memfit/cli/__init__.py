"""The `memfit` command: one thin module a verb."""
