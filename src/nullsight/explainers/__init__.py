"""Explainers that only call or differentiate a model, and adapters for anybody's."""
