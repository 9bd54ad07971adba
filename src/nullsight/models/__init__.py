"""Users' models: loading them, and running them without changing them."""
