"""Tasks whose truth is what retraining does."""
