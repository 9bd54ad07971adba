"""The demos, and the papers' experiments."""
