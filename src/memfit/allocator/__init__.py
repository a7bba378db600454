"""A model of the CUDA caching allocator, and what it says about a run."""
