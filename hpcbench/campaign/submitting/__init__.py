"""Which runs get an attempt, sending them within the budget, and waiting for them."""
