"""Every use of a private PyTorch name, with the differences between versions."""
