# One device, no sharding. With trainer.devices above 1 this is parallel=fsdp.
fsdp: false
ep: 1
