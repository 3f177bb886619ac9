"""Loading and running users' tools, environments and rewards."""
