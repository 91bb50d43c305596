"""Llama 3.2 Vision's settings, as transformers names them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from vlmkit.models.family import Architecture, SmallSizes
from vlmkit.models.mllama.costs import Costs
from vlmkit.models.mllama.weights import mllama_weights
from vlmkit.models.settings import Settings, attention_heads, rotary_scaling, rotary_settings, tower_width
from vlmkit.specs.shapes import DecoderShape, Rotary, TowerShape
from vlmkit.weights.table import Weight

if TYPE_CHECKING:
    from vlmkit.models.mllama.inputs import MllamaTaskEncoder
    from vlmkit.models.mllama.model import MllamaModel

_INPUT_ONLY_TOKENS = 8  # <|image|> is one, so it can never be a label.


@dataclass(frozen=True)
class MllamaArchitecture(Architecture):
    model_types = ("mllama",)
    title = "Llama 3.2 Vision"
    idle_keys: ClassVar = Architecture.idle_keys | {"data.max_pixels": "this model's tiles are fixed"}
    token_settings: ClassVar = {"image_token_index": "<|image|>"}

    tile: int  # Pixels along one side of a tile.
    tiles: int  # Each image is padded to this many.
    aspect_ratios: int
    global_layers: int
    tapped_layers: tuple[int, ...]

    @property
    def tile_tokens(self) -> int:
        """The class token and the patches."""
        return 1 + (self.tile // self.tower.patch) ** 2

    @property
    def feature_width(self) -> int:
        return (1 + len(self.tapped_layers)) * self.tower.hidden

    @classmethod
    def read(cls, settings: Settings) -> Self:
        text, vision = settings.section("text_config"), settings.section("vision_config")
        tower = _read_tower(vision)
        taps = vision.whole_numbers("intermediate_layers_indices", [3, 7, 15, 23, 30])
        if not taps or taps != sorted(set(taps)) or taps[-1] >= tower.layers:
            vision.refuse("intermediate_layers_indices", f"must rise and stay below the {tower.layers} layers")
        tile, tiles = vision.size("image_size", 448), vision.size("max_num_tiles", 4)
        if tile % tower.patch:
            vision.refuse("image_size", f"must be a multiple of the patch size, {tower.patch}")
        ratios = [[rows, columns] for rows in range(1, tiles + 1) for columns in range(1, tiles // rows + 1)]
        vision.require(supported_aspect_ratios=ratios, vision_output_dim=(1 + len(taps)) * tower.hidden)
        return cls(
            decoder=_read_decoder(text),
            tower=tower,
            image_token_id=settings.size(settings.spelling("image_token_index", "image_token_id"), 128256),
            tile=tile,
            tiles=tiles,
            aspect_ratios=len(ratios),
            global_layers=vision.size("num_global_layers", 8),
            tapped_layers=tuple(taps),
        )

    def small_settings(self, sizes: SmallSizes, config: Mapping[str, Any]) -> dict[str, Any]:
        text: dict[str, Any] = {**sizes.text_settings(), "cross_attention_layers": list(range(1, sizes.layers, 2))}
        del text["head_dim"]
        text["hidden_size"] = 16 * text["num_attention_heads"]
        width = 8 * sizes.tower_heads
        vision = {
            "num_hidden_layers": 2,
            "num_global_layers": 1,
            "hidden_size": width,
            _tower_heads_key(Settings(config).section("vision_config")): sizes.tower_heads,
            "intermediate_size": 3 * width,
            "image_size": 3 * self.tower.patch,
            "intermediate_layers_indices": [0, 1],
            "vision_output_dim": 3 * width,
        }
        return {"text_config": text, "vision_config": vision}

    def list_weights(self) -> Iterator[Weight]:
        return mllama_weights(self)

    def tower_split_sizes(self) -> dict[str, int]:
        return {}

    def transformers_name(self, published: str) -> str:
        if published.startswith("language_model.lm_head"):
            return published.removeprefix("language_model.")
        return "model." + published.replace("language_model.model.", "language_model.")

    def costs_class(self) -> type[Costs]:
        return Costs

    def model_class(self) -> "type[MllamaModel]":
        from vlmkit.models.mllama.model import MllamaModel

        return MllamaModel

    def task_encoder_class(self) -> "type[MllamaTaskEncoder]":
        from vlmkit.models.mllama.inputs import MllamaTaskEncoder

        return MllamaTaskEncoder


def _read_decoder(text: Settings) -> DecoderShape:
    text.require(hidden_act="silu", dropout=0.0)
    layers, hidden = text.size("num_hidden_layers", 40), text.size("hidden_size", 4096)
    heads, kv_heads = attention_heads(text, heads=32, kv_heads=8)
    text.require(head_dim=hidden // heads)
    cross_layers = text.whole_numbers("cross_attention_layers", list(range(3, 40, 5)))
    if not cross_layers or max(cross_layers) >= layers:
        text.refuse("cross_attention_layers", f"must name some of the {layers} layers")
    rotary, theta = rotary_settings(text, default_theta=5e5)
    return DecoderShape(
        vocab=text.size("vocab_size", 128256) + _INPUT_ONLY_TOKENS,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=hidden // heads,
        ffn=text.size("intermediate_size", 14336),
        eps=text.number("rms_norm_eps", 1e-5),
        init_std=text.number("initializer_range", 0.02),
        tied=False,
        rotary=Rotary(theta, adjacent_pairs=False, scaling=rotary_scaling(rotary)),
        qk_norm=None,
        cross_layers=frozenset(cross_layers),
        input_only_tokens=_INPUT_ONLY_TOKENS,
    )


def _tower_heads_key(vision: Settings) -> str:
    return vision.spelling("attention_heads", "num_attention_heads")


def _read_tower(vision: Settings) -> TowerShape:
    vision.require(hidden_act="gelu", num_channels=3, norm_eps=1e-5, is_causal=False)
    heads = vision.size(_tower_heads_key(vision), 16)
    return TowerShape(
        layers=vision.size("num_hidden_layers", 32),
        hidden=tower_width(vision, heads, 1280),
        heads=heads,
        ffn=vision.size("intermediate_size", 5120),
        eps=1e-5,
        init_std=vision.number("initializer_range", 0.02),
        tanh_gelu=False,
        rotary=None,
        patch=vision.size("patch_size", 14),
        merge=1,
        attention_bias=False,
    )
