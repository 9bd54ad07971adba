"""Searches that follow a model's gradients along its level set."""
