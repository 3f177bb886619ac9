"""Reading task files."""
