"""Planning, submitting, following, retrying and cancelling runs. Runs on the login node."""
