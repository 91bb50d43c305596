"""What a block's layers need to know about the packed sequence that passes through them."""

from dataclasses import dataclass, field

import torch
from megatron.core.packed_seq_params import PackedSeqParams

from vlmkit.data.batch import Segments
from vlmkit.nn.rotary import Rotation


@dataclass(frozen=True)
class Windows:
    """Attention in which each segment of queries has keys of its own, which may overlap those of others."""

    queries: Segments
    keys: Segments
    key_index: torch.Tensor  # [keys of all segments], into the key sequence


@dataclass(frozen=True)
class CrossView:
    """What the text sees of the images, in cross-attention layers."""

    windows: Windows
    attends: torch.Tensor  # [this rank's tokens, 1, 1]: whether the attention's output is kept.
    transforms: torch.Tensor  # The same, for the MLP's.


@dataclass(kw_only=True)
class SequenceContext(PackedSeqParams):
    """Megatron hands this to each attention and router. These fields cover the whole sequence, on every rank."""

    qkv_format: str = "thd"
    segments: Segments
    rotation: Rotation | None
    windows: Windows | None = None


@dataclass(kw_only=True)
class DecoderContext(SequenceContext):
    chunks: Segments | None
    query_scale: torch.Tensor | None  # [length, 1, 1], for layers without rotary
    image_rows: torch.Tensor  # Where image tokens lie in this rank's hidden states.
    routed_tokens: torch.Tensor  # The ids of the tokens that this rank routes.
    routed_row_ids: torch.Tensor
    row_tokens: torch.Tensor
    router_loss_scale: torch.Tensor | float
    cross: CrossView | None
    read_rows: torch.Tensor | None = None  # Of the last layer's output, the only rows that the loss reads.
    router_losses: dict[int, torch.Tensor] = field(default_factory=dict)  # By layer, so a recompute adds nothing.
    expert_tokens: dict[int, torch.Tensor] = field(default_factory=dict)  # The same. Of all the ranks that share a row.
