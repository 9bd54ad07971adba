"""What an audit found: its data, files and pages."""
