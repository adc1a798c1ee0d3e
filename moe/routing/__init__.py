"""From hidden states to each token's experts and weights, and what keeps the experts balanced."""
