"""Stored groups as a table."""
