"""Schemas, models, edit spaces, goals, steps and the judge. Nothing here knows a family of models."""
