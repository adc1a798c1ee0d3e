# Sharded within each copy of the model; the copies sum their gradients.
replicate: null
ep: 1
