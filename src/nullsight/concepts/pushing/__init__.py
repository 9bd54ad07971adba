"""Token pushing: small changes to a concept's examples that change what the concept seems to mean."""

from nullsight.concepts.pushing.pushes import add_noise

__all__ = ["add_noise"]
