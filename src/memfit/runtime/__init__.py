"""`fit()`: picks a schedule for each call, and runs it under autograd."""
