"""What every framework's `hsdp()` shares. Nothing here imports a framework."""
