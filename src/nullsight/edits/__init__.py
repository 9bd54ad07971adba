"""What a threat allows around a row."""
