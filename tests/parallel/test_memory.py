"""Each axis must lower what a rank holds. docs/parallelism.md has the figures, which `-s` prints."""

import functools

import pytest
import torch

from tests.support.commands import make_job
from tests.support.measuring import fine_tune, on_grid
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.planning.memory import exact_state
from vlmkit.verification.measure import training_data

PARTS = ("tower", "decoder", "experts", "tower_saved", "decoder_saved", "state")


@pytest.fixture(scope="module")
def held(checkpoint, tmp_path_factory):
    """held(words) gives the bytes on each rank, for one micro-batch of one sample."""
    folder = tmp_path_factory.mktemp("memory")
    sample = chat("<image>" + "x" * 200, "y" * 16, images=[noise_image(folder / "a.png", 256, 256)])
    common = (*fine_tune(checkpoint("qwen3_vl_moe"), write_jsonl(folder / "one.jsonl", [sample])), "parallel.etp=1")

    @functools.cache
    def measure(words):
        job = make_job(*common, "data.max_pixels=65536", "train.global_batch=2", *words.split())
        by_rank = on_grid(job, functools.partial(_bytes_held, job))
        print(f"\n{words or 'one rank'}:", {part: max(rank[part] for rank in by_rank) // 1024 for part in PARTS})
        return job, by_rank

    return measure


def _bytes_held(job, grid):
    saved, part = {"tower": {}, "decoder": {}}, ["decoder"]

    def note(tensor):
        saved[part[0]][tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def forward_step(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            return model(batch)

    engine = Engine(job, grid, starting_weights(job), StepFunctions(forward_step=forward_step))
    optimizer = engine.prepare_training()
    if grid.stage == 0:
        tower = engine.chunks[0].vision_model.encoder
        tower.register_forward_pre_hook(lambda *_: part.__setitem__(0, "tower"))
        tower.register_forward_hook(lambda *_: part.__setitem__(0, "decoder"))
    engine.accumulate_gradients(next(iter(training_data(job).train_dataloader())).micro_batches[:1])
    optimizer.step()

    weights = {placed.local.untyped_storage().data_ptr() for placed in engine.parameters}
    held = dict.fromkeys(PARTS, 0)
    for name, storages in saved.items():
        held[f"{name}_saved"] = sum(size for address, size in storages.items() if address not in weights)
    for placed in engine.parameters:
        weight = job.architecture.weights[placed.key]
        name = "experts" if weight.split == "expert" else "decoder" if weight.part == "language" else "tower"
        held[name] += placed.local.nbytes
        held["state"] += placed.local.nbytes + placed.local.main_grad.nbytes
    held["state"] += sum(each.local.nbytes for each in optimizer.state_tensors() if ".exp_avg" in each.key)
    return held


# The most that a rank may hold, as a share of one rank's: a half for what the axis splits, plus what it leaves whole,
# such as norms, the patch embedding, rotary tables and, without sequence parallelism, the inputs of each block.
PROMISES = {
    "launcher.devices=2": {"state": 0.76},
    "parallel.tp=2 parallel.sp=false": {"tower": 0.6, "decoder": 0.52, "tower_saved": 0.55, "decoder_saved": 0.8},
    "parallel.tp=2": {"tower": 0.6, "decoder": 0.52, "tower_saved": 0.55, "decoder_saved": 0.6},
    "parallel.tp=2 parallel.encoder_tp=1": {"tower_saved": 0.6},
    "parallel.cp=2": {"tower_saved": 0.6, "decoder_saved": 0.65, "state": 0.76},
    "parallel.pp=2": {"decoder": 0.51, "experts": 0.5, "decoder_saved": 0.6},
    "parallel.ep=2": {"experts": 0.5},
    "parallel.etp=2": {"experts": 0.5},
    "parallel.encoder_pp=1": {},
    "train.recompute=selective": {"tower_saved": 0.75},
    "train.recompute=full": {"tower_saved": 0.1, "decoder_saved": 0.25},
}


@pytest.mark.parametrize("words", PROMISES)
def test_an_axis_lowers_what_it_promises(words, held):
    (_, (alone,)), (job, by_rank) = held(""), held(words)
    for part, share in PROMISES[words].items():
        assert 0 < max(rank[part] for rank in by_rank) <= share * alone[part], part
    planned = max(map(sum, exact_state(job, job.layout)))
    assert max(rank["state"] for rank in by_rank) == pytest.approx(planned, rel=0.01)


def test_selective_recompute_drops_the_experts_activations(held):
    (_, (kept,)), (_, (recomputed,)) = held(""), held("train.recompute=selective")
    layers, tokens, top_k, hidden, ffn = 4, 64 + 200 + 16, 2, 128, 48
    assert kept["decoder_saved"] - recomputed["decoder_saved"] >= layers * tokens * top_k * (hidden + 4 * ffn) * 4


def test_a_tower_stage_has_no_decoder_layers_and_the_other_no_tower(held):
    _, (tower_stage, decoder_stage) = held("parallel.encoder_pp=1")
    assert tower_stage["experts"] == decoder_stage["tower"] == decoder_stage["tower_saved"] == 0
