"""The exact symmetry group of a network, and searches and proofs over its orbits."""
