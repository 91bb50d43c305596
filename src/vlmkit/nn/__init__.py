"""The layers that Megatron-Core's blocks are built from."""
