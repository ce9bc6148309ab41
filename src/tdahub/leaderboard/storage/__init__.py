"""A board's files, in a folder or on the Hub."""
