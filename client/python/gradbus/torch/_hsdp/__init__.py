"""`gradbus.torch.hsdp()`: hybrid sharded data parallel for PyTorch modules."""
