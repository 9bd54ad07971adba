"""Differentiable models: torch modules, and twins of scikit-learn's and ONNX models."""
