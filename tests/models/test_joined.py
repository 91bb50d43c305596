"""Any tower on any decoder. The oracles are transformers' LLaVA, and its class of each part alone."""

import dataclasses
import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from PIL import Image

from tests.models.test_against_transformers import assert_logits_match, conversations, in_fp64
from tests.support.checkpoints import GEMMA
from tests.support.commands import make_job, metrics, train_on_ranks, vlmkit
from tests.support.exports import export, json_in, tensors_in, tiny
from tests.support.generation import their_tokens, write_prompts
from tests.support.measuring import assert_equal, fine_tune, measured, on_grid
from tests.support.parts import CONTRASTIVE, LONE_PARTS, make_part
from tests.support.runs import saved_tensors
from tests.support.samples import write_jsonl
from tests.support.text_models import edit_config
from vlmkit.base.errors import InputError
from vlmkit.config.files import to_yaml
from vlmkit.data.conversation import Conversation
from vlmkit.engine.engine import build_chunks
from vlmkit.engine.inputs import task_encoder
from vlmkit.engine.starting_weights import BaseWeights, starting_weights
from vlmkit.job.sources import part_sources
from vlmkit.verification import oracle
from vlmkit.verification.measure import training_data

TOWERS = (*CONTRASTIVE, "smolvlm", "llama4", "qwen3_vl", "mllama", "qwen3_5", "gemma4")
DECODERS = ("llama", "qwen3", "smolvlm", "qwen3_vl", "qwen3_vl_moe", "llama4", "qwen3_5", "qwen3_5_moe", *GEMMA)
NOT_IN_LLAVA = ("qwen3_vl_moe", "qwen3_5_moe", *GEMMA)


def cases(every, usual):
    return [pytest.param(*case, marks=[] if case in usual else pytest.mark.exhaustive) for case in every]


@pytest.fixture(scope="session")
def part(checkpoint, tmp_path_factory):
    make = functools.cache(lambda kind: make_part(kind, tmp_path_factory.mktemp(kind)))
    return lambda kind: make(kind) if kind in LONE_PARTS else checkpoint(kind)


@pytest.fixture
def joined(part, chats):
    """The words of a short job."""

    def words(tower, decoder, *more):
        sources = f"model.vision_from={part(tower)}", f"model.language_from={part(decoder)}"
        return (*fine_tune("null", chats), *sources, "data.max_sample_length=4096", "run.dir=run", *more)

    return words


def their_features(kind, folder):
    """Return a function from an image to what the tower's own class makes of it, as [features, width]."""
    images = hf.AutoImageProcessor.from_pretrained(folder)
    whole = hf.AutoModel if kind in CONTRASTIVE else hf.AutoModelForImageTextToText
    model = whole.from_pretrained(folder, dtype=torch.float32)
    model = model if kind in (*CONTRASTIVE, "llama4") else model.model

    def features(image):
        inputs = images(images=[image], return_tensors="pt")
        pixels = inputs["pixel_values"].float()
        if kind == "naflex":
            mask = inputs["pixel_attention_mask"]
            output = model.vision_model(pixels, mask, inputs["spatial_shapes"], output_hidden_states=True)
            return output.hidden_states[-2][mask.bool()]
        if kind in CONTRASTIVE:
            tower = getattr(model, "vision_model", model)
            return tower(pixels, output_hidden_states=True).hidden_states[-2][0, int(kind == "clip") :]
        if kind == "smolvlm":
            hidden = model.vision_model(pixels[0]).last_hidden_state
            return model.connector.pixel_shuffle(hidden, model.config.scale_factor).flatten(0, 1)
        if kind == "llama4":
            return model.vision_model(pixels).last_hidden_state.flatten(0, 1)
        if kind == "mllama":
            output = model.vision_model(pixels, inputs["aspect_ratio_ids"], inputs["aspect_ratio_mask"])
            return output.last_hidden_state[inputs["aspect_ratio_mask"].bool()].flatten(0, 1)
        if kind == "gemma4":
            hidden = model.vision_tower(pixels, inputs["image_position_ids"]).last_hidden_state
            return model.embed_vision.embedding_pre_projection_norm(hidden)
        return model.visual(pixels, inputs["image_grid_thw"]).last_hidden_state

    return features


def our_features(job, grid):
    """Return the tower's output for all samples in one batch, and their images."""
    (model,), data = build_chunks(job, grid, starting_weights(job)), training_data(job)
    samples = conversations(data)
    output = model.eval().vision_model(data.encoder.batch([list(map(data.encoder.encode_sample, samples))]))
    images = [Image.open(path) for sample in samples for path in sample.images]
    return output[0] if isinstance(output, list) else output, images


@pytest.mark.parametrize("tower", TOWERS)
def test_a_tower_gives_the_features_of_its_own_class(tower, joined, part):
    job = make_job(*joined(tower, "qwen3", "data.max_pixels=null"))

    @torch.no_grad()
    def check(grid):
        ours, images = our_features(job, grid)
        expected = torch.cat(list(map(their_features(tower, part(tower)), images)))
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)

    on_grid(job, check)


@pytest.mark.parametrize(("tower", "side"), cases([("clip", 40), ("siglip", 16)], usual=[("clip", 40)]))
def test_another_image_size_scales_the_positions_as_transformers_does(tower, side, joined, part):
    sizes = f"model.overrides.vision_config.image_size={side}", "model.overrides.vision_config.num_hidden_layers=1"
    job, square = make_job(*joined(tower, "qwen3", *sizes)), {"height": side, "width": side}
    size = {"size": {"shortest_edge": side}, "crop_size": square} if tower == "clip" else {"size": square}

    @torch.no_grad()
    def check(grid):
        ours, images = our_features(job, grid)
        pixels = hf.AutoImageProcessor.from_pretrained(part(tower), **size)(images, return_tensors="pt")["pixel_values"]
        theirs = hf.AutoModel.from_pretrained(part(tower)).vision_model
        expected = theirs(pixels, interpolate_pos_encoding=True, output_hidden_states=True).hidden_states[1]
        torch.testing.assert_close(ours, expected[:, int(tower == "clip") :].flatten(0, 1), atol=1e-4, rtol=0)

    on_grid(job, check)


@pytest.mark.parametrize(("decoder",), cases([(each,) for each in DECODERS], usual=[("smolvlm",), ("gemma4_e",)]))
def test_a_decoder_gives_the_text_logits_of_its_own_class(decoder, joined, part):
    job, texts = make_job(*joined("siglip", decoder)), ("A question that is longer than any window. " * 2, "Yes.")
    turns = [{"role": role, "parts": [text]} for role, text in zip(("user", "assistant"), texts, strict=True)]
    sample = Conversation.of(turns, [], "chat", 1)

    @torch.no_grad()
    def check(grid):
        if decoder in LONE_PARTS:
            messages = [{"role": turn["role"], "content": turn["parts"][0]} for turn in turns]
            inputs = hf.AutoTokenizer.from_pretrained(part(decoder)).apply_chat_template(messages, return_tensors="pt")
            expected = hf.AutoModelForCausalLM.from_pretrained(part(decoder))(**inputs).logits[0]
        else:
            theirs = in_fp64(oracle.load_oracle(part(decoder))), hf.AutoProcessor.from_pretrained(part(decoder))
            expected = oracle.oracle_logits(*theirs, sample)
        encoder, (model,) = task_encoder(job), build_chunks(job, grid, starting_weights(job))
        logits = model.eval()(dataclasses.replace(encoder.batch([[encoder.encode_sample(sample)]]), labels=None))
        torch.testing.assert_close(logits[:, : expected.shape[1]], expected, atol=1e-4, rtol=0)

    on_grid(job, check)


IN_LLAVA = [("siglip", decoder) for decoder in DECODERS if decoder not in NOT_IN_LLAVA] + [("clip", "llama")]


@pytest.mark.parametrize(("tower", "decoder"), cases(IN_LLAVA, usual=[("siglip", "qwen3")]))
def test_the_llava_export_has_our_logits_loss_gradients_and_greedy_tokens(tower, decoder, joined, chats, tmp_path):
    train_on_ranks(*joined(tower, decoder, "train.steps=1", "optim.lr=1e-2"))
    assert "transformers gives the run's within" in export("run", "out")
    assert json_in("out", "config.json")["architectures"] == ["LlavaForConditionalGeneration"]

    words = (*fine_tune("out", chats), "model.router_loss=0", "train.global_batch=8", "train.micro_batch=2")
    assert_logits_match(job := make_job(*words))
    assert_equal(measured(*words, steps=1), on_grid(job, lambda grid: oracle.measure_transformers(job))[0])

    prompts, tokenizer = write_prompts(tmp_path), hf.AutoTokenizer.from_pretrained("out")
    asked = write_jsonl(tmp_path / "p.jsonl", prompts)
    outcome = vlmkit("generate", "run", "--input", asked, "--max-new-tokens", 6, "--special-tokens")
    assert outcome.status == 0, outcome
    answers = [json.loads(line)["answer"] for line in outcome.out.splitlines()]
    assert answers == [tokenizer.decode(tokens) for tokens in their_tokens(Path("out"), prompts, 6)]


PAIRS = [(a, b) for a in TOWERS for b in DECODERS if a != "siglip_alone" and not b.startswith(a)]
OWN_FAMILY = {("llama4", "llama"): "llama4", ("smolvlm", "llama"): "idefics3"}


@pytest.mark.parametrize(("tower", "decoder"), cases(PAIRS, usual=[("qwen3_vl", "gemma4_e"), ("gemma4", "llama")]))
def test_each_pair_trains_exports_and_loads_again(tower, decoder, joined, chats):
    train_on_ranks(*joined(tower, decoder, "train.steps=1", "optim.lr=1e-2", f"data.val={chats}", "eval.samples=0"))
    said, in_llava = export("run", "out"), tower in ("clip", "siglip") and decoder not in NOT_IN_LLAVA
    model_type = "llava" if in_llava else OWN_FAMILY.get((tower, decoder), "vlmkit_joined")
    assert json_in("out", "config.json")["model_type"] == model_type
    is_ours = model_type == "vlmkit_joined"
    assert ("only vlmkit runs" in said, "transformers gives the run's" in said) == (is_ours, not is_ours)
    assert ("vlmkit generate out" in Path("out/README.md").read_text()) == is_ours
    again = vlmkit("eval", *fine_tune("out", chats), f"data.val={chats}", "data.max_sample_length=4096", "--json")
    assert again.json()["loss"] == pytest.approx(metrics("run")[-1]["val_loss"], rel=1e-6)


LAYOUTS = [
    ("clip", "llama", "parallel.tp=2"),
    ("siglip", "qwen3", "parallel.cp=2 parallel.pp=2"),
    ("clip", "qwen3", "launcher.devices=2"),
    ("naflex", "qwen3", "parallel.tp=2 parallel.sp=false"),
    ("mllama", "qwen3", "parallel.tp=2"),
    ("qwen3_vl", "llama", "parallel.cp=2"),
    ("clip", "gemma4_e", "parallel.pp=2"),
    ("gemma4", "qwen3_5", "parallel.tp=2"),
    ("siglip", "qwen3_vl_moe", "parallel.ep=2"),
]


@pytest.mark.parametrize(("tower", "decoder", "layout"), cases(LAYOUTS, usual=LAYOUTS[:1]))
def test_a_layout_equals_one_rank(tower, decoder, layout, joined):
    assert_equal(
        measured(*joined(tower, decoder, *layout.split()), steps=2), measured(*joined(tower, decoder), steps=2)
    )


@pytest.mark.parametrize(("tower",), cases([(each,) for each in TOWERS], usual=[("clip",)]))
def test_the_feature_cache_changes_no_loss_of_the_first_stage(tower, joined):
    def losses(caches):
        more = "freeze=projector_only", f"train.cache_features={caches}", f"run.dir={caches}", "data.workers=0"
        return [step["loss"] for step in train_on_ranks(*joined(tower, "qwen3", *more, "train.global_batch=8"))]

    assert losses("true") == pytest.approx(losses("false"), rel=1e-5)


def test_without_a_recipe_lora_trains_the_fresh_projector_whole_and_peft_runs_the_adapter(part, chats):
    sources = f"model.vision_from={part('siglip')}", f"model.language_from={part('llama')}"
    outcome = vlmkit("train", *sources, "peft=lora", f"data.train={chats}", "train.steps=1", "run.dir=run")
    assert outcome.status == 0 and "trained whole: multi_modal_projector.linear_1" in outcome.out, outcome
    assert "peft gives the run's within" in export("run", "out", "--adapter")
    published = tensors_in(part("siglip"))
    for name, tensor in tensors_in("out/base").items():
        assert not name.startswith("vision_tower.") or torch.equal(tensor, published[name.partition(".")[2]])


def test_the_two_stages_rehearse_and_a_later_run_may_take_another_tower(chats, part):
    common = ("scale=tiny", "parallel=single", f"data.train={chats}", "train.steps=1", "optim.warmup=0")
    for stage in ("align", "tune"):
        train_on_ranks(f"recipe=llava_{stage}", *common)
    first, second = (saved_tensors(f"runs/llava_{stage}-tiny") for stage in ("align", "tune"))
    assert {key.split(".")[3] for key in first if key.startswith("optimizer.state.param.")} == {"projector"}
    moved = {key.split(".")[0] for key in first if key in second and not torch.equal(first[key], second[key])}
    assert moved == {"language_model", "projector", "optimizer"}

    job = make_job(*fine_tune("runs/llava_tune-tiny", chats), f"model.vision_from={part('qwen3_vl')}")
    key, encoder = "language_model.decoder.final_layernorm.weight", task_encoder(job)
    assert torch.equal(BaseWeights(job).homes[key].read(key), second[key])
    assert job.architecture.title == "Qwen3-VL's tower on Qwen3" and encoder.feature_token == "<|image_pad|>"


@pytest.mark.exhaustive
def test_a_fresh_decoder_of_a_recipe_takes_a_tower_and_that_run_another_decoder(part, chats):
    train_on_ranks(*tiny("qwen3_vl_2b", chats, f"model.vision_from={part('clip')}"))
    assert "transformers gives the run's within" in export("run", "out")
    for source in ("run", "out"):
        job = make_job(*fine_tune(source, chats), f"model.language_from={part('llama')}")
        key = "vision_model.position_table"
        assert torch.equal(BaseWeights(job).homes[key].read(key), saved_tensors("run")[key])
        assert task_encoder(job).feature_id == job.architecture.image_token_id == 320


def test_a_text_model_may_be_named_as_pretrained(joined, part, chats):
    job = make_job(*fine_tune(part("llama"), chats), f"model.vision_from={part('clip')}")
    assert job.architecture == make_job(*joined("clip", "llama")).architecture
    assert part_sources(job.config.model).keys() == {"language", "vision"}
    BaseWeights(job).fill()
    with pytest.raises(InputError, match=r"has no language part; add model\.language_from"):
        make_job(f"model.vision_from={part('clip')}")


def test_two_qwens_keep_the_decoders_token_ids_and_m_rope(joined, part, tmp_path):
    tower = edit_config(shutil.copytree(part("qwen3_vl"), tmp_path / "tower"), image_token_id=7)
    job = make_job(*joined("qwen3_vl", "qwen3_5", f"model.vision_from={tower}"))
    assert job.architecture.image_token_id == json_in(part("qwen3_5"), "config.json")["image_token_id"]
    encoder = task_encoder(job)
    assert encoder.positions(encoder.image_tokens((2, 1)), [(2, 1)]).tolist() == [[0, 0, 0], [0, 1, 0]]
    encoder = task_encoder(make_job(*joined("qwen3_vl", "llama")))
    assert encoder.positions(encoder.image_tokens((2, 1)), [(2, 1)]).tolist() == [[0], [1]]


@pytest.mark.parametrize("tower", ["siglip", "smolvlm", "qwen3_vl"])
def test_a_resolved_config_gives_the_same_model_and_keeps_its_overrides(tower, joined):
    job = make_job(*joined(tower, "llama", "model.overrides.text_config.rms_norm_eps=0.5"))
    Path("resolved.yaml").write_text(to_yaml(job.config))
    again = make_job("recipe=resolved.yaml")
    assert again.config.model.architecture == job.config.model.architecture
    assert again.architecture.decoder.norm.eps == 0.5


@pytest.mark.parametrize(
    ("tower", "decoder"),
    cases(
        [
            ("clip", "qwen3"),
            ("naflex", "qwen3_vl_moe"),
            ("mllama", "llama4"),
            ("gemma4", "qwen3_5"),
            ("qwen3_vl", "gemma4_e"),
        ],
        usual=[],
    ),
)
def test_verify_shrinks_each_part_as_its_family_does(tower, decoder, part):
    sources = f"model.vision_from={part(tower)}", f"model.language_from={part(decoder)}"
    assert vlmkit("verify", *sources, "parallel.tp=2", "--json").json()["passed"]


def test_what_would_compute_something_else_is_refused(joined, part, tmp_path):
    def edited(kind, **settings):
        return edit_config(shutil.copytree(part(kind), tmp_path / kind), **settings)

    for words, phrase in [
        (joined("siglip", "mllama"), "decoder takes only its own family's tower"),
        (joined("llama", "qwen3"), "model_type is llama; a tower must come from clip, siglip"),
        (joined("siglip", "clip"), "model_type is clip; a language part must be llama, qwen3"),
        (joined("clip", "llama", "model.overrides.vision_feature_layer=-2"), "only -1 is, with fewer layers"),
        (joined("siglip", "llama", "model.overrides.vision_feature_select_strategy=default"), "only full is"),
        (joined("siglip", "llama", "model.overrides.vision_config.num_hidden_layers=4"), "has no vision_tower."),
        (joined("siglip", "llama", "model.overrides.vision_config.patch_size=9"), "has no vision_tower."),
        (joined("siglip", "llama", "model.overrides.vision_config.depth=1"), "has no effect"),
        (joined("naflex", "llama", "model.overrides.model_type=llava"), "it must be vlmkit_joined"),
        (joined("qwen3_vl", "llama", "model.overrides.vision_config.deepstack_visual_indexes=[1]"), "only [] is"),
        (joined("clip", "llama", f"model.vision_from={edited('siglip_alone', hidden_act='relu')}"), "json: hidden_act"),
        (joined("clip", "llama", f"model.language_from={edited('llama', num_hidden_layers=3)}"), "no place for"),
    ]:
        with pytest.raises(InputError) as error:
            BaseWeights(make_job(*words)).fill()
        assert phrase in str(error.value)
