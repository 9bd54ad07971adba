"""What an attacker may do to an input, and what must stay the same."""
