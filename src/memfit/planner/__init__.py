"""Graph in, schedules out. Nothing here knows PyTorch."""
