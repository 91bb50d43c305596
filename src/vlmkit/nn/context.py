"""What a block's layers need to know about the packed sequence that passes through them."""

from dataclasses import dataclass, field

import torch
from megatron.core.packed_seq_params import PackedSeqParams

from vlmkit.data.batch import Segments
from vlmkit.nn.rotary import Rotation


@dataclass(kw_only=True)
class SequenceContext(PackedSeqParams):
    """Megatron hands this to each attention and router. These fields cover the whole sequence, on every rank."""

    qkv_format: str = "thd"
    segments: Segments
    rotation: Rotation


@dataclass(kw_only=True)
class DecoderContext(SequenceContext):
    chunks: Segments | None
    query_scale: torch.Tensor | None  # [length, 1, 1], for layers without rotary
    image_rows: torch.Tensor  # Where image tokens lie in this rank's hidden states.
    routed_tokens: torch.Tensor  # The ids of the tokens that this rank routes.
    routed_row_ids: torch.Tensor
    row_tokens: torch.Tensor
    router_loss_scale: torch.Tensor | float
    router_losses: dict[int, torch.Tensor] = field(default_factory=dict)  # By layer, so a recompute adds nothing.
