"""Tables: frames, columns, inferred threats, pipelines, and the search that only queries a model."""
