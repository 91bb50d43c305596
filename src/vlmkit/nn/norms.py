"""Norms with the constructor that Megatron's layer specs call."""

import torch
from megatron.core.transformer import TransformerConfig

from vlmkit.parallel.replicas import tag


def torch_norm(config: TransformerConfig, hidden_size: int, eps: float) -> torch.nn.Module:
    kind = torch.nn.RMSNorm if config.normalization == "RMSNorm" else torch.nn.LayerNorm
    norm = kind(hidden_size, eps=eps, dtype=config.params_dtype)
    for parameter in norm.parameters():
        tag(parameter, sequence_parallel=config.sequence_parallel)
    return norm
