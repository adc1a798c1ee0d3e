# Each rank keeps some of the experts and tokens travel to them. The rest is sharded as in fsdp.
ep: null
