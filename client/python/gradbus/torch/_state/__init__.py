"""Saves and restores PyTorch's objects for `gradbus.State`."""
