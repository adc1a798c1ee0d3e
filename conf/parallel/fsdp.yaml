# Every weight, gradient and optimizer state is sharded over all ranks.
fsdp: true
ep: 1
