"""A step's parameters, FLOPs and memory, in a rank or on a login node."""
