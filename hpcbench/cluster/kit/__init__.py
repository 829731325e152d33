"""Topology, reachability and collective timing, for `check`, the launchers and the probe.

It runs in the user's Python too, so it needs only the standard library and torch, from Python 3.9.
"""
