"""`gradbus.State`, which commits each training step and repeats one that a failure has spoiled."""
