"""Three steps' losses and each parameter's first gradient equal one rank's, under every layout."""

import functools
import itertools
import math

import pytest

from tests.support.commands import make_job
from tests.support.marks import rarely
from tests.support.measuring import DENSE, KINDS, MOE, assert_equal, fine_tune, measured
from tests.support.samples import chat, noise_image, write_jsonl

AXES = {
    "dp": {},
    "tp": {"tp": 2},
    "sp": {"tp": 2, "sp": True},
    "pp": {"pp": 2},
    "vpp": {"pp": 2, "vpp": 2},
    "cp": {"cp": 2},
    "ep": {"ep": 2},
    "etp": {"etp": 2},
    "encoder_tp": {"tp": 2, "encoder_tp": 1},
    "encoder_pp": {"encoder_pp": 1},
}
IMPLIED = {("tp", "sp"), ("tp", "encoder_tp"), ("pp", "vpp")}
PAIRS = [pair for pair in itertools.combinations(AXES, 2) if pair not in IMPLIED]
EIGHT_RANKS = ("sp", "pp", "cp", "ep")


def layout_words(axes):
    degrees = {"sp": False, "etp": 1} | {key: value for axis in axes for key, value in AXES[axis].items()}
    return [f"parallel.{key}={str(value).lower()}" for key, value in degrees.items()]


def cases():
    """`make test` takes each axis and every other pair on one family, in rotation."""
    for turn, axes in enumerate([*((axis,) for axis in AXES), *PAIRS, EIGHT_RANKS]):
        kinds = MOE if {"ep", "etp"} & set(axes) else KINDS
        usual = {kinds[turn % len(kinds)]} if len(axes) != 2 or turn % 2 else set()
        for kind in kinds:
            marks = [] if kind in usual else [pytest.mark.exhaustive]
            yield pytest.param(kind, axes, id=f"{kind}-{'+'.join(axes)}", marks=marks)
    for kind in DENSE:
        yield pytest.param(kind, EIGHT_RANKS[:3], id=f"{kind}-sp+pp+cp", marks=pytest.mark.exhaustive)


one_rank = functools.cache(measured)


def assert_like_one_rank(common, *layout):
    assert_equal(measured(*common, *layout), one_rank(*common))


@pytest.mark.parametrize(("kind", "axes"), list(cases()))
def test_layout_equals_one_rank(kind, axes, checkpoint, chats):
    common, words = fine_tune(checkpoint(kind), chats), layout_words(axes)
    fewest = make_job(*common, *words, "train.global_batch=24").layout
    copies = 2 if "dp" in axes else 1
    rows = math.lcm(2, fewest.dp * copies * (fewest.stages if fewest.vpp > 1 else 1))
    # A router loss large enough that an error in it would show.
    common += (f"train.global_batch={rows}", "model.router_loss=0.1")
    assert_like_one_rank(common, *words, f"launcher.devices={fewest.world * copies}")


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("qwen3_vl_tied", "parallel.pp=2 parallel.pp_layers=[1,3]"),  # Fewer layers than DeepStack levels.
        ("qwen3_vl", "parallel.pp=4"),
        ("mllama", "parallel.pp=4 train.recompute=full"),  # The last stage has no cross-attention layer.
        ("mllama", "parallel.tp=2 parallel.sp=false parallel.cp=2 train.recompute=selective"),
        ("mllama", "parallel.tp=2 parallel.cp=2 parallel.pp=2"),
        ("qwen3_vl", "parallel.pp=3 parallel.tp=2"),
        ("qwen3_vl_moe", "parallel.tp=4 parallel.encoder_tp=2 parallel.etp=2 parallel.ep=2"),
        ("qwen3_vl", "parallel.cp=3"),  # Divides neither the decoder's heads nor the tower's.
        ("qwen3_5", "parallel.cp=3 train.recompute=full"),  # Nor the delta net's.
        ("llama4", "parallel.cp=8"),  # More ranks than key-value heads, and than the tower's heads.
        ("llama4_maverick", "parallel.tp=2 parallel.etp=2 parallel.ep=2"),
        # The keys of layers 1 and 2 join on two stages and are read on two. Its one key head is in halves.
        ("gemma4_e", "parallel.pp=3 parallel.pp_layers=[2,2,2] parallel.tp=2 train.recompute=full"),
        ("gemma4_e", "parallel.pp=2 parallel.tp=2 parallel.sp=false"),  # Layers that reuse keys skip rows.
        rarely("gemma4_e", "parallel.cp=2 train.recompute=selective"),
        rarely("gemma4", "parallel.tp=4 parallel.encoder_tp=2"),  # Two ranks for each global key head.
        ("gemma4_moe", "parallel.tp=2 parallel.cp=2 parallel.ep=2 train.recompute=selective"),
        ("llama4", "parallel.tp=2 train.micro_batch=4"),
        ("qwen3_vl_moe", "train.micro_batch=4"),
        ("llama4", "launcher.devices=2 parallel.overlap=false"),
        ("qwen3_vl_moe", "train.recompute=full"),
        ("llama4_maverick", "train.recompute=selective"),
        ("qwen3_vl_moe", "train.recompute=full parallel.tp=2 parallel.pp=2 parallel.cp=2 parallel.ep=2"),
        ("qwen3_vl_moe", "train.recompute=selective parallel.tp=2 parallel.sp=false parallel.cp=2"),
    ],
)
def test_other_settings_equal_one_rank(kind, words, checkpoint, chats):
    rows = 4 if "micro_batch" in words else 2
    common = (*fine_tune(checkpoint(kind), chats), f"train.global_batch={rows}", "model.router_loss=0.1")
    assert_like_one_rank(common, *words.split())


@pytest.mark.parametrize(
    ("kind", "freeze", "words"),
    [
        ("qwen3_vl", "freeze.patterns=[*embed*,model.visual]", "train.recompute=full"),
        ("llama4_maverick", "freeze.patterns=[*embed*,*norm*,*self_attn*]", "train.recompute=selective"),
        ("qwen3_vl", "freeze.patterns=[*embed*]", "train.recompute=full parallel.cp=2"),
        ("qwen3_vl_tied", "freeze=projector_only", "parallel.pp=2 launcher.devices=4"),
        ("llama4", "freeze=language_only", "parallel.encoder_pp=1 parallel.ep=2"),
        ("mllama", "freeze=cross_attention_only", "launcher.devices=2 train.recompute=full"),
        ("llama4", "freeze=language", "parallel.ep=2 train.recompute=full"),
        ("qwen3_vl_moe", "freeze=vision_except_positions", "parallel.tp=2 parallel.encoder_tp=1"),
    ],
)
def test_frozen_parts_change_no_other_gradient(kind, freeze, words, checkpoint, chats):
    assert_like_one_rank(
        (*fine_tune(checkpoint(kind), chats), freeze, "data.pack=false", "train.global_batch=4"), *words.split()
    )


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", rarely("llama4"), "mllama"])
@pytest.mark.parametrize("words", ["launcher.devices=2", "launcher.devices=4 parallel.pp=2 parallel.ep=2"])
def test_one_rank_with_only_text_beside_one_with_images(kind, words, checkpoint, tmp_path):
    samples = [chat("Hello.", "Hi."), chat("<image>What?", "Noise.", images=[noise_image(tmp_path / "a.png", 60, 90)])]
    data = write_jsonl(tmp_path / "two.jsonl", samples)
    words = words.removesuffix(" parallel.ep=2") if kind in DENSE else words
    assert_like_one_rank(
        (*fine_tune(checkpoint(kind), data), "data.pack=false", "train.global_batch=2"), *words.split()
    )


@pytest.mark.parametrize("kind", ["qwen3_vl", rarely("llama4"), "mllama"])
def test_one_large_image_and_context_shards_without_labels(kind, checkpoint, tmp_path):
    sample = chat("<image>", "A.", images=[noise_image(tmp_path / "a.png", 350, 290)])
    data = write_jsonl(tmp_path / "one.jsonl", [sample])
    common = (*fine_tune(checkpoint(kind), data), "data.max_pixels=102400", "train.global_batch=1")
    assert_like_one_rank(common, "parallel.cp=4")


def test_a_row_length_of_1234_needs_no_multiple(checkpoint, chats):
    common = (*fine_tune(checkpoint("qwen3_vl"), chats), "data.seq_length=1234", "train.global_batch=1")
    assert_like_one_rank(common, "parallel.tp=2", "parallel.cp=2")


@pytest.mark.parametrize("recipe", ["llama4_omni_8b", rarely("qwen3_vl_2b"), rarely("qwen3_vl_30b_a3b")])
def test_fresh_weights_are_the_same_under_every_layout(recipe, chats):
    common = (
        f"recipe={recipe}",
        "scale=tiny",
        "parallel=single",
        f"data.train={chats}",
        "optim.lr=1e-5",
        "train.global_batch=2",
    )
    experts = ["parallel.ep=2"] * (recipe != "qwen3_vl_2b")
    assert_like_one_rank(common, "parallel.tp=2", "parallel.encoder_tp=2", *experts or ["parallel.pp=2"])
