"""Linear datamodeling, with its sealed truth."""
