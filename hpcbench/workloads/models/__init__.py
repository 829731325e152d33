"""Building a model from its config or weights, and faster versions of some layers."""
