"""Sentences as inputs: their words, their encoding, and the edits that leave them reading the same."""
