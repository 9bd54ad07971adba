"""TCAV: probes, scores, and the tests that turn them into conclusions."""
