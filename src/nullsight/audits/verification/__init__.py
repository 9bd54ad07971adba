"""Checking a saved report against its model and its rows."""
