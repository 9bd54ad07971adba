"""What an audit measures beside its findings."""
