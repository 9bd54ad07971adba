"""Explainers that differentiate the model."""
