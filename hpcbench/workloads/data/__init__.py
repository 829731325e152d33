"""Reading, tokenizing and caching data on a login node, and mapping it into a rank."""
