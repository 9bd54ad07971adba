"""Reading a model's layers: which ones, their activations, and a class's gradients."""
