"""The one runner of searches and provers, and what is built on it."""
