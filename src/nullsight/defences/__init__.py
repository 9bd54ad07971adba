"""Certificates, hardened explainers, detectors, repairs and served reasons."""
