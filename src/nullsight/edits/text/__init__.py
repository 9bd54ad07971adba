"""What an attacker may do to a sentence."""
