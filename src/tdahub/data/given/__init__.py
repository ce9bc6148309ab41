"""Data as a user holds it in Python, read as the inputs and labels of their model."""
