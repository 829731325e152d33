"""Why scaling is lost, and what each fix is worth. docs/scaling-loss.md gives the rules."""
