"""Users' inputs: their schema, and what their values look like."""
