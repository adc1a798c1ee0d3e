# Top-k of the logits, then softmax over those k.
score: topk_softmax
