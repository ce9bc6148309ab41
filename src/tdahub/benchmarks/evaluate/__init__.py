"""From attributions to scores."""
