"""Large outputs, such as logits, that take no memory until they are read, and little then.

A deferred tensor holds a recipe (`recipe`) in the place of its values. Views and row-wise operators
extend the recipe (`tensor`). A function that leaves little of each row, such as a loss or `argmax`
(`reductions`), runs it slice by slice under autograd (`slices`). Anything else makes it whole.
"""
