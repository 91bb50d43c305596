"""The prompt formats that a family can name. Imports no torch, which their task encoders do."""

from typing import NamedTuple

from vlmkit.models.towers.gemma4 import Gemma4Tower
from vlmkit.models.towers.llama4 import Llama4Tower
from vlmkit.models.towers.mllama import MllamaTower
from vlmkit.models.towers.qwen3_vl import Qwen3VLTower
from vlmkit.models.towers.siglip import SiglipTower
from vlmkit.models.towers.tower import Tower


class PromptFormat(NamedTuple):
    task_encoder: str  # A ChatTaskEncoder, as `module:class`.
    tower: type[Tower]  # For which it cuts images up.
    token_settings: dict[str, str]  # A config's keys for token ids, with each token's spelling.
    idle_keys: dict[str, str]  # Patterns of recipe keys that do nothing with it, and why.


_NO_VIDEO = {"data.video_*": "this model takes no video"}

SMOLVLM = PromptFormat(
    "vlmkit.models.prompts.smolvlm:SmolVLMTaskEncoder", SiglipTower, {"image_token_id": "<image>"}, _NO_VIDEO
)
GEMMA4 = PromptFormat(
    "vlmkit.models.prompts.gemma4:Gemma4TaskEncoder",
    Gemma4Tower,
    {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"},
    {"data.video_*": "vlmkit gives this model no video"},
)
LLAMA4 = PromptFormat(
    "vlmkit.models.prompts.llama4:Llama4TaskEncoder",
    Llama4Tower,
    {"image_token_index": "<|patch|>", "boi_token_index": "<|image_start|>", "eoi_token_index": "<|image_end|>"},
    _NO_VIDEO,
)
MLLAMA = PromptFormat(
    "vlmkit.models.prompts.mllama:MllamaTaskEncoder",
    MllamaTower,
    {"image_token_index": "<|image|>"},
    _NO_VIDEO | {"data.max_pixels": "this model's tiles are fixed"},
)
QWEN3_VL = PromptFormat(
    "vlmkit.models.prompts.qwen3_vl:Qwen3VLTaskEncoder",
    Qwen3VLTower,
    {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    {},
)
