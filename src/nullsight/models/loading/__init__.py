"""Opening a model by name or from a file."""
