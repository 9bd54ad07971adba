"""Concept explanations, and the attacks on their example images."""
