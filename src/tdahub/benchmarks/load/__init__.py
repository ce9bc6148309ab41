"""From an id, a card or a bundle to a loaded benchmark."""
