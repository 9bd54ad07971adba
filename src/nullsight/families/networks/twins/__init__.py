"""Differentiable twins of scikit-learn models."""
