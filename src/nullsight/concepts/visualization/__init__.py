"""Faceted feature visualisation."""
