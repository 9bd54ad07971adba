"""Tree ensembles: readers, TreeSHAP, the search and proof over bins, and refitting."""
