"""Small random CLIP and SigLIP models and a Qwen3 text model, as transformers writes them."""

import transformers as hf

from tests.support.checkpoints import randomize
from tests.support.text_models import VOCAB, byte_level_tokenizer, make_llama

_LAYERS = {"num_hidden_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
_TEXT = _LAYERS | {"vocab_size": 16, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
_TOWER = _LAYERS | {"patch_size": 8, "image_size": 27}  # Three pixels fill no patch, as in SigLIP So400m.
_SQUARE = {"height": 27, "width": 27}
_CONTRASTIVE = {
    "clip": lambda: (
        hf.CLIPModel(hf.CLIPConfig(vision_config=_TOWER, text_config=_TEXT)),
        hf.CLIPImageProcessor(size={"shortest_edge": 27}, crop_size=_SQUARE),
    ),
    "siglip": lambda: (
        hf.SiglipModel(hf.SiglipConfig(vision_config=_TOWER, text_config=_TEXT)),
        hf.SiglipImageProcessor(size=_SQUARE, image_mean=[0.3, 0.4, 0.6]),
    ),
    "siglip_alone": lambda: (
        hf.SiglipVisionModel(hf.SiglipVisionConfig(**_TOWER)),
        hf.SiglipImageProcessor(size=_SQUARE),
    ),
    "naflex": lambda: (
        hf.Siglip2Model(
            hf.Siglip2Config(vision_config=_LAYERS | {"patch_size": 8, "num_patches": 16}, text_config=_TEXT)
        ),
        hf.Siglip2ImageProcessor(patch_size=8, max_num_patches=20),
    ),
}
CONTRASTIVE = tuple(_CONTRASTIVE)
LONE_PARTS = (*CONTRASTIVE, "llama", "qwen3")


def make_part(kind, folder):
    if kind == "llama":
        return make_llama(folder, _tokenizer(VOCAB))
    if kind == "qwen3":
        model, processor = _qwen3()
    else:
        model, processor = _CONTRASTIVE[kind]()
    randomize(model, seed=0)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _tokenizer(length):
    """No text holds its pad token, to whose embedding transformers gives no gradient."""
    tokenizer = byte_level_tokenizer(length=length)
    tokenizer.pad_token = "<|begin_of_text|>"
    return tokenizer


def _qwen3():
    """It has rows to spare, and its tokenizer names an image token of its own, as Qwen3.5's does."""
    sizes = {"num_hidden_layers": 4, "hidden_size": 48, "intermediate_size": 80, "head_dim": 16}
    config = hf.Qwen3Config(
        vocab_size=VOCAB, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True, **sizes
    )
    tokenizer = _tokenizer(VOCAB - 20)
    tokenizer._set_model_specific_special_tokens({"image_token": "<|begin_of_text|>"})
    return hf.Qwen3ForCausalLM(config), tokenizer
