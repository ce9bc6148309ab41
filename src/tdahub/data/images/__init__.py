"""Images: decoding them, and painting on them."""
