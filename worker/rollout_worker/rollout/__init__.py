"""One rollout: the turn loop, and the two ways of holding a conversation with a model server."""
