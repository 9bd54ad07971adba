"""Proofs for chains of affine layers and activations, over every edit in a box."""
