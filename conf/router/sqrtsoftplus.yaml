# Each expert is scored on its own, without an upper bound.
score: sqrtsoftplus
