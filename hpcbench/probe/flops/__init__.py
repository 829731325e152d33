"""Counting a model's FLOPs on a copy with fake weights. Importing these modules loads torch."""
