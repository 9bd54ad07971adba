"""Users' inputs: tensors, tables and images."""
