"""`plan`: what a training step would need, worked out on fake tensors."""
