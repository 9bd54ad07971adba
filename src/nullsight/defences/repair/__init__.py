"""Changing a model so that its explanations are harder to forge."""
