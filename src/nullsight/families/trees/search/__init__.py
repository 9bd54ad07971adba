"""Forging TreeSHAP over the bins of an ensemble, or proving that it cannot be forged."""
