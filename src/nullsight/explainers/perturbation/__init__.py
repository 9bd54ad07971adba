"""Explainers that only evaluate the model."""
