"""Every file in a campaign folder, and its format. Runs anywhere."""
