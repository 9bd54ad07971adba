"""Explainers that give one number for each word of a sentence."""
