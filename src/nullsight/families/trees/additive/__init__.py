"""Additive models: scorecards, explainable boosting machines and linear models."""
