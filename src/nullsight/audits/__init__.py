"""`attack`, `audit` and `verify`: sampling, execution and replay."""
