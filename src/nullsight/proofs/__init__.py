"""Provers, which show that no edit in a scope meets a goal."""
