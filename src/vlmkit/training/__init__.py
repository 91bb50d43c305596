"""The Lightning module, strategy, data module and callbacks around Megatron-Core's engine."""
