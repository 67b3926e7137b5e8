"""Python values to nodes, and back."""
