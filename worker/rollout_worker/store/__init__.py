"""The SQLite store. It is the one truth about each group; memory only mirrors what it has committed."""
