"""What counts as a forged explanation."""
