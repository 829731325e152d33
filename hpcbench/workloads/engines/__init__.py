"""The two ways to train a built-in workload in a rank: our loop, and Trainer."""
