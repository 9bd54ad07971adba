"""Text: tokenisers, disguises, synonym swaps, and explainers of words."""
