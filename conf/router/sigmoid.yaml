# Each expert is scored on its own, between 0 and 1.
score: sigmoid
