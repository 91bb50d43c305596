"""Train vision-language models on Megatron-Core."""
