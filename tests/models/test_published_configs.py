"""A config means what it means to the installed transformers, whoever saved it."""

import contextlib
import copy
import dataclasses
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from PIL import Image
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.checkpoints import FAMILIES, SIZES
from tests.support.commands import make_job, vlmkit
from tests.support.text_models import LLAMAS, make_llama
from vlmkit.base.errors import InputError
from vlmkit.config.keys import merged
from vlmkit.config.schema import ParallelConfig
from vlmkit.models.families.llama4_text import text_config
from vlmkit.models.family import keys_read, read_architecture, shrunk
from vlmkit.models.settings import Settings, check_decoder, check_loading
from vlmkit.nn.rotary import text_rotation
from vlmkit.verification.fixture import write_model

KINDS = [kind for kind in FAMILIES if kind not in ("qwen3_vl_tied", "llama4_maverick")]
LLAVAS = {
    "siglip_qwen3": (),
    "clip_qwen3": (
        "model.architecture.vision_config.model_type=clip_vision_model",
        "model.architecture.vision_feature_select_strategy=default",
    ),
}
SECTIONS = ("text_config", "vision_config")
# An unusual value for each setting that transformers looks at and a family may leave unread. Setting them all must
# change nothing, so a setting that matters cannot be excused by listing it here.
PROBES = {
    "attention_chunk_size": 2,
    "auto_map": {"AutoProcessor": "processing_mine.Mine"},
    "bos_token_id": 7,
    "dtype": "float16",
    "eos_token_id": 7,
    "fusion_config": {"patch_embeddings": False},
    "gradient_checkpointing": True,
    "head_dim": 6,
    "init_std": 0.5,
    "initializer_factor": 0.5,
    "initializer_range": 0.5,
    "interleave_moe_layer_step": 3,
    "is_causal": False,
    "layer_types": ["sliding_attention"] * SIZES["tiny"].vit_layers,
    "max_position_embeddings": 4,
    "model_type": "other",
    "no_rope_layer_interval": 2,
    "output_attentions": False,  # True needs another attention kernel.
    "output_hidden_states": True,
    "output_router_logits": True,
    "pad_token_id": 7,
    "partial_rotary_factor": 0.5,
    "return_dict": True,  # False changes the type of the result.
    "rope_parameters": {"rope_type": "default", "rope_theta": 7.0},
    "rope_theta": 7.0,
    "sliding_window": 2,
    "tie_word_embeddings": True,
    "use_cache": False,
    "vocab_size_per_layer_input": 3,
    "vision_aspect_ratio": "anyres_max_9",
    "vision_config.is_causal": True,
    "vision_feature_layer": -2,
    "vision_feature_select_strategy": "full",
}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def with_config(folder, config, weights=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if weights:
        shutil.copy(weights / "model.safetensors", folder)
    return folder


def nested(dotted):
    changes = {}
    for key, value in dotted.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        changes = merged(changes, value)
    return changes


def their_config(config):
    return hf.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))


def as_they_understand(config):
    """The config with transformers' defaults, aliases and rotary settings written out."""
    return json.loads(their_config(config).to_json_string(use_diff=False))


def their_inputs(folder):
    if config_in(folder)["model_type"] == "llama":
        return {"input_ids": torch.arange(20, 40)[None]}
    processor = hf.AutoProcessor.from_pretrained(folder)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}
    image = Image.radial_gradient("L").resize((40, 40)).convert("RGB")
    inputs = processor(text=[processor.apply_chat_template([turn])], images=[[image]], return_tensors="pt")
    return dict(inputs.to(torch.float32))


def their_results(folder, inputs):
    """The logits of a training step, and those of a step from the cache."""
    auto = hf.AutoModelForImageTextToText if "pixel_values" in inputs else hf.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=torch.float32)
    trained = model.train()(**inputs, labels=inputs["input_ids"].clamp(max=100)).logits.detach()
    options = dict(max_new_tokens=2, min_new_tokens=2, use_cache=True, output_logits=True, return_dict_in_generate=True)
    return trained, model.eval().generate(**inputs, **options).logits[1]


@contextlib.contextmanager
def recorded_reads(config):
    """Collect the dotted keys that transformers looks up, present or not, other than to copy or check a config."""
    theirs, read, lookup = their_config(config), set(), hf.PreTrainedConfig.__getattribute__
    prefixes = {type(getattr(theirs, name)): f"{name}." for name in SECTIONS if name in config} | {type(theirs): ""}

    def recording(self, name):
        kind, caller = type(self), sys._getframe(1)
        while caller.f_code.co_name in ("__getattribute__", "recording"):
            caller = caller.f_back
        declared = [field.name for field in dataclasses.fields(kind)]
        is_setting = name in (*declared, "per_layer_config") or not hasattr(kind, name)
        is_bookkeeping = Path(caller.f_code.co_filename).stem in ("configuration_utils", "dataclasses")
        if kind in prefixes and is_setting and name[0] != "_" and not is_bookkeeping:
            read.add(prefixes[kind] + kind.attribute_map.get(name, name))
        return lookup(self, name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hf.PreTrainedConfig, "__getattribute__", recording)
        yield read


def our_keys(config):
    if config["model_type"] == "llama":
        text_config(settings := Settings(config))
        check_loading(settings)
        check_decoder(settings)
        return settings.keys_read | {"model_type"}
    # The tokenizer decides the token ids, and an export writes them.
    return keys_read(config) | set(read_architecture(config).prompt_format.token_settings)


@pytest.mark.parametrize("kind", [*KINDS, "llama", *LLAVAS])
def test_each_setting_that_transformers_reads_is_ours_too_or_changes_nothing(kind, checkpoint, tmp_path):
    if kind in LLAVAS:
        write_model(make_job("recipe=llava_align", "scale=tiny", *LLAVAS[kind]), folder := tmp_path / "llava")
    else:
        folder = make_llama(tmp_path / "llama", **LLAMAS["yarn"]) if kind == "llama" else checkpoint(kind)
    config, inputs = config_in(folder), their_inputs(folder)
    with recorded_reads(config) as read:
        expected = their_results(folder, inputs)
    assert any(key.endswith("rms_norm_eps") for key in read)
    unread = {key: key.rpartition(".")[2] for key in read - our_keys(config)}
    assert not sorted(key for key, name in unread.items() if name not in PROBES)
    probed = merged(config, nested({key: PROBES.get(key, PROBES[name]) for key, name in unread.items()}))
    if (vision := probed.get("vision_config", {})).get("layer_types") and "num_hidden_layers" in vision:
        vision["layer_types"] = vision["layer_types"][: vision["num_hidden_layers"]]
    our_keys(probed)
    found = their_results(with_config(tmp_path / "probed", probed, weights=folder), inputs)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama4", {"vision_config.hidden_act": "relu", "vision_config.norm_eps": 0.1, "tie_word_embeddings": True}),
        ("llama4", {"vision_config.multi_modal_projector_bias": True, "text_config.router_jitter_noise": 0.5}),
        ("qwen3_vl", {"text_config.rope_parameters.mrope_interleaved": False, "text_config.use_sliding_window": True}),
        ("qwen3_vl", {"text_config.layer_types": ["full_attention"] * 4, "text_config.sliding_window": 2}),
        ("qwen3_vl_moe", {"text_config.norm_topk_prob": False, "text_config.logit_softcapping": 1.0}),
        ("mllama", {"text_config.tie_word_embeddings": True, "vision_config.tie_word_embeddings": True}),
    ],
)
def test_settings_that_only_seem_to_matter_are_ignored_as_transformers_does(kind, changes, checkpoint, tmp_path):
    folder = checkpoint(kind)
    config, inputs = merged(config_in(folder), nested(changes)), their_inputs(folder)
    found = their_results(with_config(tmp_path, config, weights=folder), inputs)
    torch.testing.assert_close(found, their_results(folder, inputs), atol=0, rtol=0)
    assert read_architecture(config) == read_architecture(config_in(folder))


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("qwen3_vl", "text_config.is_causal", False),
        ("qwen3_vl_moe", "text_config.sliding_window", 2),
        ("qwen3_vl", "text_config.attention_chunk_size", 2),
        ("llama4", "is_causal", False),
    ],
)
def test_a_setting_that_no_config_class_declares_can_matter_and_is_refused(kind, key, value, checkpoint, tmp_path):
    folder = checkpoint(kind)
    with_config(tmp_path, merged(config_in(folder), nested({key: value})), weights=folder)
    inputs = their_inputs(folder)
    assert not torch.allclose(their_results(tmp_path, inputs)[1], their_results(folder, inputs)[1], atol=1e-3)
    with pytest.raises(InputError, match=rf"config\.json: {key}={value} is not implemented.*model\.overrides\.{key}"):
        make_job("recipe=demo", f"model.pretrained={tmp_path}")
    make_job("recipe=demo", f"model.pretrained={tmp_path}", f"model.overrides.{key}=null")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("text_config.per_layer_config", {"0": {"intermediate_size": 8}}),
        ("text_config.layer_types", ["sliding_attention"] * 4),
        ("transformers_weights", "other.safetensors"),
        ("configuration_files", ["config.5.0.0.json"]),
    ],
)
def test_what_transformers_obeys_in_every_family_is_refused(key, value, checkpoint):
    with pytest.raises(InputError, match=f"{key}=.* is not implemented"):
        read_architecture(merged(config_in(checkpoint("qwen3_vl")), nested({key: value})))


@pytest.mark.parametrize("kind", [*FAMILIES])
def test_an_absent_setting_has_the_default_of_transformers(kind, checkpoint):
    config, compared = config_in(checkpoint(kind)), 0
    for section in (None, *SECTIONS):
        for name in config.get(section, config).keys() - {"model_type", "transformers_version", *SECTIONS}:
            lacking = copy.deepcopy(config)
            del lacking.get(section, lacking)[name]
            try:
                expected = read_architecture(as_they_understand(lacking))
            except Exception:  # The default does not fit the other sizes.
                continue
            assert read_architecture(lacking) == expected, (section, name)
            compared += 1
    assert compared > 20


def test_a_null_per_layer_config_gives_all_layers_one_head_size(checkpoint):
    """transformers reads it so, though it then saves a config that means otherwise."""
    config = merged(config_in(checkpoint("gemma4")), nested({"text_config.per_layer_config": None}))
    theirs, layers = their_config(config).text_config.per_layer_config, read_architecture(config).decoder.stack
    assert [layer.mixer.head_dim for layer in layers] == [theirs[each].head_dim for each in range(len(layers))]


YARN = {"type": "yarn", "factor": 4.0, "mrope_section": [8, 4, 4]}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_vl", {"vision_config.num_hidden_layers": 9, "vision_config.num_attention_heads": 2}),
        ("qwen3_vl", {"vision_config.rope_parameters.rope_type": "default", "text_config.rope_theta": 7.0}),
        ("qwen3_vl", {"text_config.rope_parameters": None, "text_config.rope_scaling": YARN}),
        ("qwen3_vl_moe", {"text_config.num_experts": 3, "text_config.num_local_experts": 5}),
        ("gemma4_e", {"text_config.per_layer_config": {str(layer): {"head_dim": 8} for layer in (1, 3, 5)}}),
        ("llama4", {"image_token_id": 5}),
        ("mllama", {"image_token_id": 5, "vision_config.num_attention_heads": 2}),
    ],
)
def test_other_spellings_mean_what_they_do_to_transformers(kind, changes, checkpoint):
    config = merged(config_in(checkpoint(kind)), nested(changes))
    assert read_architecture(config) == read_architecture(as_they_understand(config))
    small = shrunk(config, ParallelConfig())
    assert read_architecture(small) == read_architecture(as_they_understand(small))
    assert read_architecture(small).tower.encoder.layers < 9


def test_yarn_takes_the_outer_length_and_deepseeks_scales(checkpoint):
    rotary = YARN | {"original_max_position_embeddings": 64, "mscale": 2.0, "mscale_all_dim": 0.5}
    text = {"rope_parameters": None, "rope_scaling": rotary, "original_max_position_embeddings": 16}
    config = merged(config_in(checkpoint("qwen3_vl")), {"text_config": text})
    theirs, ours = their_config(config).text_config, read_architecture(config).decoder
    frequencies, gain = ROPE_INIT_FUNCTIONS["yarn"](theirs)
    rotation = text_rotation(ours.rotary, ours.head_dim, torch.ones(1, 3, dtype=torch.int64))
    assert gain != 1 and torch.equal(rotation.sin[0, 0], frequencies.sin() * gain)
    assert ours.rotary.scaling.original_length == theirs.rope_parameters["original_max_position_embeddings"] == 16


def saved_by_other_tools(config):
    """With transformers 4's rotary and generic keys, and what trainers add."""
    generic = {"top_k": 50, "pruned_heads": {}, "id2label": {"0": "LABEL_0"}, "torch_dtype": "bfloat16", "prefix": None}
    config = merged(config, {"text_config": generic, "vision_config": generic | {"tie_word_embeddings": True}})
    text = config["text_config"]
    if read_architecture(config).in_transformers_4:
        text["rope_scaling"] = dict(text.pop("rope_parameters"))
        text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
    added = {"hidden_size": text["hidden_size"], "vocab_size": text["vocab_size"], "unsloth_optimized": True}
    return config | added | {"keys_to_ignore_at_inference": ["past_key_values"], "use_cache": False}


@pytest.mark.parametrize("kind", KINDS)
def test_a_config_that_other_tools_saved_loads_and_is_kept_whole(kind, checkpoint, tmp_path):
    config = saved_by_other_tools(config_in(checkpoint(kind)))
    job = make_job("recipe=demo", f"model.pretrained={with_config(tmp_path, config)}")
    assert job.architecture == read_architecture(config_in(checkpoint(kind)))
    assert all(job.config.model.architecture[name] == config[name] for name in config if name[0] != "_")


@pytest.mark.parametrize(
    ("word", "phrase"),
    [
        ("model.overrides.text_config.num_layers=2", "did you mean num_hidden_layers?"),
        ("model.overrides.txt_config.hidden_size=8", "did you mean text_config.hidden_size or"),
        ("model.overrides.hidden_size=8", "did you mean text_config.hidden_size or vision_config.hidden_size?"),
        ("model.overrides.text_config.slidng_window=null", "did you mean sliding_window?"),
        ("model.overrides.text_config.rope_parameters.rope_type=yarn", "text_config.rope_scaling.rope_type"),
        ("model.overrides.text_config.tie_word_embeddings=true", "did you mean tie_word_embeddings?"),
        ("model.overrides.text_config.top_k=2", "text_config.top_k=2 has no effect on this model; remove it"),
    ],
)
def test_an_override_with_no_effect_is_refused(word, phrase, checkpoint, tmp_path):
    with_config(tmp_path, saved_by_other_tools(config_in(checkpoint("qwen3_vl"))))
    with pytest.raises(InputError, match="has no effect") as error:
        make_job("recipe=demo", f"model.pretrained={tmp_path}", word)
    assert phrase in str(error.value)


def test_an_override_may_clear_a_setting_that_is_only_carried(checkpoint, tmp_path):
    with_config(tmp_path, saved_by_other_tools(config_in(checkpoint("qwen3_vl"))))
    job = make_job("recipe=demo", f"model.pretrained={tmp_path}", "model.overrides.unsloth_optimized=null")
    assert job.config.model.architecture["unsloth_optimized"] is None


def test_a_misspelt_setting_of_a_fresh_model_is_refused():
    with pytest.raises(InputError, match=r"architecture\.vision_config\.patch_sze .* did you mean patch_size"):
        make_job("recipe=demo", "model.architecture.vision_config.patch_sze=4")


@pytest.mark.parametrize(
    ("name", "method", "noted", "advice"),
    [
        ("Qwen3-VL-30B-A3B-Thinking-FP8", "fp8", None, "=Qwen/Qwen3-VL-30B-A3B-Thinking"),
        ("Qwen3-VL-8B-Instruct-AWQ-4bit", "awq", None, "=Qwen/Qwen3-VL-8B-Instruct"),
        ("Llama-3.2-11B-Vision-unsloth-bnb-4bit", "bitsandbytes", None, "=meta-llama/Llama-3.2-11B-Vision"),
        ("Llama-4-Scout-17B-16E-quantized.w4a16", "compressed-tensors", None, "=meta-llama/Llama-4-Scout-17B-16E"),
        ("mine-GPTQ-Int4", "gptq", None, "/mine"),
        ("small", "gptq", "someone/receipts", "=someone/receipts"),
        ("small", "gptq", None, "its model card should name"),
    ],
)
def test_a_quantized_model_is_refused_in_two_lines_that_name_its_original(name, method, noted, advice, tmp_path):
    (tmp_path / "mine").mkdir()
    quantization = {"quant_method": method, "ignored_layers": [f"layers.{layer}" for layer in range(300)]}
    config = {"model_type": "qwen3_vl", "_name_or_path": noted, "quantization_config": quantization}
    folder = with_config(tmp_path / name, config)
    with pytest.raises(InputError) as error:
        make_job("recipe=demo", f"model.pretrained={folder}")
    problem, way_out = str(error.value).splitlines()
    assert f"model.pretrained={folder} is quantized ({method})" in problem and way_out.endswith(advice)


def test_a_quantized_part_is_refused_under_its_own_key(tmp_path):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "awq"}}
    folder = with_config(tmp_path / "Llama-3.1-8B-Instruct-AWQ-INT4", config)
    outcome = vlmkit("plan", "recipe=llama4_omni_8b", f"model.language_from={folder}")
    outcome.refused("model.language_from=meta-llama/Llama-3.1-8B-Instruct")
    assert len(outcome.err.splitlines()) == 2
