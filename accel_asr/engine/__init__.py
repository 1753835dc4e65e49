"""The only code that knows one process from DDP, FSDP and DeepSpeed."""
