"""SHAP values of an ensemble."""
