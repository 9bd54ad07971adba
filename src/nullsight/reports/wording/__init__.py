"""An audit's result in words that a risk committee can follow. "Edit limit" is their name for the budget."""
