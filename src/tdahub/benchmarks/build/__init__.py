"""From a card to a bundle."""
