"""One reader a library: its trees, stated on the features that it was fitted on."""
