"""The main jobs, which join every other part."""
