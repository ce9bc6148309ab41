"""Text: tokens, padding and invented facts."""
