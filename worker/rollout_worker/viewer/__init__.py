"""The pages that show a run, and the routes that feed them."""
