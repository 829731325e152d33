"""Why scaling is lost, and what each fix is worth. docs/methods.md gives the rules."""
