"""The Gauss-Newton matrix and its approximations, and solving with them."""
