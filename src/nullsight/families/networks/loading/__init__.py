"""Networks from model hubs and exported files."""
