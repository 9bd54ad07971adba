"""Certificates, fixes and detectors."""
