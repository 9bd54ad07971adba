"""Tree ensembles in NumPy and numba: reading them, their SHAP values, and searches and bounds over their bins."""
