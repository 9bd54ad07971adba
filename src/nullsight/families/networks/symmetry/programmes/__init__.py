"""Linear and quadratic programmes over a kernel and a box, solved for a batch of rows."""
