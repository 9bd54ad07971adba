"""The exact symmetry group of a model, and optimisation over its orbits."""
