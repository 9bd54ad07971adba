"""The one judge of forged inputs, and the verdicts that follow from it."""
