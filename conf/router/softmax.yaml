# Softmax over all experts, then top-k.
score: softmax
