"""Counting a model's floating-point operations. Importing these modules loads torch."""
