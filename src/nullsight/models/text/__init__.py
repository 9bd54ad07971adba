"""Models of text, and how each reads a string."""
