"""Searches over the edits of a sentence."""
