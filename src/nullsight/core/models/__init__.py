"""Opening the user's model, and running it without changing it."""
