"""The prompt formats that a family can name. Imports no torch, which their task encoders do."""

from collections.abc import Mapping
from typing import NamedTuple

from vlmkit.models.towers.contrastive import NaFlexTower, SquareTower
from vlmkit.models.towers.gemma4 import Gemma4Tower
from vlmkit.models.towers.llama4 import Llama4Tower
from vlmkit.models.towers.mllama import InlineMllamaTower, MllamaTower
from vlmkit.models.towers.qwen3_vl import Qwen3VLTower
from vlmkit.models.towers.siglip import SiglipTower
from vlmkit.models.towers.tower import Tower


class PromptFormat(NamedTuple):
    task_encoder: str  # A ChatTaskEncoder, as `module:class`.
    tower: type[Tower]  # For which it cuts images up.
    token_settings: dict[str, str]  # A config's keys for token ids, with each token's spelling.
    idle_keys: dict[str, str]  # Patterns of recipe keys that do nothing with it, and why.
    # What another language model's tokenizer and chat template need, to take its images.
    tokens: tuple[str, ...] = ()
    markup: Mapping[str, str] = {}  # What the template writes for an "image", and maybe a "video".
    token_roles: Mapping[str, str] = {}  # The attributes of a tokenizer in which its processor looks tokens up.


_NO_VIDEO = {"data.video_*": "this model takes no video"}

SMOLVLM = PromptFormat(
    "vlmkit.models.prompts.smolvlm:SmolVLMTaskEncoder",
    SiglipTower,
    {"image_token_id": "<image>"},
    _NO_VIDEO,
    ("<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"),  # Its processor adds the last.
    {"image": "<image>"},
)
NAFLEX_LLAVA = PromptFormat(
    "vlmkit.models.prompts.llava:NaFlexTaskEncoder",
    NaFlexTower,
    {"image_token_index": "<image>"},
    _NO_VIDEO,
    ("<image>",),
    {"image": "<image>"},
    {"image_token": "<image>"},
)
LLAVA = NAFLEX_LLAVA._replace(
    task_encoder="vlmkit.models.prompts.llava:SquareTaskEncoder",
    tower=SquareTower,
    idle_keys=_NO_VIDEO | {"data.max_pixels": "this tower has one size, model.overrides.vision_config.image_size"},
)
GEMMA4 = PromptFormat(
    "vlmkit.models.prompts.gemma4:Gemma4TaskEncoder",
    Gemma4Tower,
    {
        "image_token_id": "<|image|>",
        "boi_token_id": "<|image>",
        "eoi_token_id": "<image|>",
        "audio_token_id": "<|audio|>",
        "video_token_id": "<|video|>",
    },
    {"data.video_*": "vlmkit gives this model no video"},
    ("<|image>", "<|image|>", "<image|>", "<|video|>"),  # Its processor adds the last.
    {"image": "<|image|>"},
    {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"},
)
LLAMA4 = PromptFormat(
    "vlmkit.models.prompts.llama4:Llama4TaskEncoder",
    Llama4Tower,
    {"image_token_index": "<|patch|>", "boi_token_index": "<|image_start|>", "eoi_token_index": "<|image_end|>"},
    _NO_VIDEO,
    ("<|image_start|>", "<|image_end|>", "<|tile_x_separator|>", "<|tile_y_separator|>", "<|image|>", "<|patch|>"),
    {"image": "<|image|>"},
)
MLLAMA = PromptFormat(
    "vlmkit.models.prompts.mllama:MllamaTaskEncoder",
    MllamaTower,
    {"image_token_index": "<|image|>"},
    _NO_VIDEO | {"data.max_pixels": "this model's tiles are fixed"},
    ("<|image|>",),
    {"image": "<|image|>"},
)
INLINE_MLLAMA = MLLAMA._replace(
    task_encoder="vlmkit.models.prompts.mllama:InlineMllamaTaskEncoder", tower=InlineMllamaTower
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
    ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")},
)
