"""What the probe does besides where a job script, or the program itself, starts the ranks.

`marks` tells the script's shells when the training has run, and `launchers` holds the script's own
launcher to the run's size.
"""
