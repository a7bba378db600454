"""A run as a log of events, and the questions asked of it."""
