"""Splitting: runs operators whose rows are independent in slices, forward and backward."""
