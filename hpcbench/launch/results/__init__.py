"""From what the ranks recorded, or what a program printed, to the result of an attempt."""
