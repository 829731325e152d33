"""Each run's state, why it failed, and how to retry it. Runs on a login node."""
