"""What runs in the user's Python: it watches a rank train, and writes down the facts.

It needs only the standard library and torch, from Python 3.9 and torch 2.1 on. `launch/results`
turns the facts into a result, outside the user's process.
"""
