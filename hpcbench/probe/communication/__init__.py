"""What the ranks exchange in a step, and what that costs. Importing these modules loads torch."""
