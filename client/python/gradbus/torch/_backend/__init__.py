"""The `torch.distributed` backend: c10d's process group on top of a `gradbus.Group`."""
