"""Running a torch module, and watching what it does."""
