"""What a run will cost, worked out without its hardware: `moe plan`, and the check before training."""
