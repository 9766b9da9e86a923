"""Live models: one file for each framework's conventions, and their table."""
