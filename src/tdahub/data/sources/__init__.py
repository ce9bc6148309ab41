"""Where rows come from, and how a bundle refers to them."""
