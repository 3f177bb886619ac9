"""The coordinator owns all state. The executor runs groups, and owns none."""
