"""A board as tables and as a page."""
