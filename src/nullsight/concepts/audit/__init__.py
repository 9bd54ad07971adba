"""Auditing a class's concepts, and verifying the result."""
