"""The experts' weights, and the backends that compute with them."""
