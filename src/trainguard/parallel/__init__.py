"""What the guard knows of DDP, FSDP and process groups, their private names included."""
