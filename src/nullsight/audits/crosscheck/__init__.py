"""Checks on whether an explanation understates what a model does with a column."""
