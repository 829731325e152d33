"""A whole proposal's hours: reading its file, costing each experiment, and writing two pages."""
