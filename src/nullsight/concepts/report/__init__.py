"""A concept audit's findings, as files, a page and terminal output."""
