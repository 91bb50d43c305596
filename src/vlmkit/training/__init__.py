"""The Lightning module, strategy, data module and callbacks."""
