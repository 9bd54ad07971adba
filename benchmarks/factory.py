"""The model that the command-line benchmark loads. It imports no peer, so that their import is not timed."""

from nullsight.experiments.training import mlp


def flows_model():
    return mlp(23, 8, 8, 7)
