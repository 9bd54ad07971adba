"""Other people's explainers, taken as they are."""
