"""What a model is trained on, and what is measured on it."""
