"""The planner's bytes and FLOPs against real steps. docs/planning.md has the figures, which `-rP` prints."""

import functools

import pytest

from tests.support.commands import make_job
from tests.support.measuring import KINDS, fine_tune, on_grid
from tests.support.resources import flop_counter, peak_of_steps, state_of
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.planning.devices import device_of
from vlmkit.planning.estimate import planner_of
from vlmkit.planning.memory import exact_state
from vlmkit.planning.work import FlopCount
from vlmkit.verification.measure import training_data

BF16, LORA, QLORA, OFFLOAD = "train.precision=bf16", "peft=lora", "peft=qlora", "optim.offload=true"


def cases(usual, everything):
    """The usual ones, and the rest behind `make test-all`."""
    return [*usual, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in everything if case not in usual)]


def engine_of(job, grid):
    return Engine(job, grid, starting_weights(job), StepFunctions())


def first_batches(job):
    return next(iter(training_data(job).train_dataloader())).micro_batches


MIXES = (
    "parallel=single",
    f"launcher.devices=3 train.global_batch=3 {BF16}",
    "parallel.tp=2 freeze=vision",
    f"parallel.tp=2 parallel.encoder_tp=1 parallel.cp=2 {LORA} {BF16}",
    "parallel.pp=2 freeze=projector_only",
    f"parallel.pp=2 parallel.vpp=2 launcher.devices=4 train.global_batch=4 {BF16}",
    f"parallel.encoder_pp=1 {LORA} freeze=vision peft.modules_to_save=[embed_tokens]",
    f"launcher.devices=2 {LORA} peft.rank=3 peft.targets=[q_proj,down_proj]",
    "parallel.cp=2 freeze=language parallel.overlap=false",
    f"parallel.tp=2 {QLORA} {BF16}",
    f"launcher.devices=2 {OFFLOAD}",
)
EXPERT_MIXES = (
    f"parallel.ep=2 launcher.devices=4 train.global_batch=4 {BF16}",
    f"parallel.tp=2 parallel.ep=2 parallel.etp=1 {LORA}",
    "parallel.etp=2 freeze=language_only",
    f"parallel.ep=2 {QLORA} {OFFLOAD} {BF16}",
    f"parallel.etp=2 {QLORA}",
)
STATE_CASES = [(kind, mix) for kind in KINDS for mix in MIXES + EXPERT_MIXES * ("moe" in kind or "llama4" in kind)]
USUAL_STATE_CASES = [
    ("qwen3_vl_tied", MIXES[5]),
    ("mllama", MIXES[1]),
    ("llama4_maverick", EXPERT_MIXES[1]),
    ("qwen3_vl_moe", EXPERT_MIXES[3]),
]


@pytest.mark.parametrize(("kind", "words"), cases(USUAL_STATE_CASES, STATE_CASES))
def test_state_bytes_are_exact(kind, words, checkpoint, chats):
    job = make_job(*fine_tune(checkpoint(kind), chats), *words.split())

    def measure(grid):
        engine = engine_of(job, grid)
        optimizer = engine.prepare_training()
        engine.accumulate_gradients(first_batches(job))
        optimizer.step()
        return grid.stage, state_of(engine, optimizer)

    ranks = on_grid(job, measure)
    fullest = [max((state for at, state in ranks if at == stage), key=sum) for stage in range(job.layout.stages)]
    assert exact_state(job, job.layout) == fullest


POLICIES = ("freeze=none", "freeze=projector_only", "freeze=language_only", LORA, f"{LORA} peft.targets=[down_proj]")
FLOP_CASES = [(kind, policy) for kind in KINDS for policy in POLICIES]
USUAL_FLOP_CASES = [("qwen3_vl_moe", POLICIES[0]), ("llama4_maverick", POLICIES[1]), ("mllama", POLICIES[3])]


@pytest.mark.parametrize(("kind", "words"), cases(USUAL_FLOP_CASES, FLOP_CASES))
def test_flops_are_within_3_percent_of_torchs_counter(kind, words, checkpoint, chats):
    packs = not kind.startswith("qwen3_5")  # The delta rule pads a row's last chunks to one length, which torch counts.
    job = make_job(*fine_tune(checkpoint(kind), chats), "train.global_batch=4", f"data.pack={packs}", *words.split())

    def measure(grid):
        engine, batches = engine_of(job, grid), first_batches(job)
        engine.prepare_training()
        with flop_counter() as counter:
            engine.accumulate_gradients(batches)
        return FlopCount(job).of_batches(batches), counter.get_total_flops()

    ((counted, measured),) = on_grid(job, measure)
    print(f"{kind} {words}: {counted / measured - 1:+.2%}")
    assert counted == pytest.approx(measured, rel=0.03)


SELECTIVE, FULL, PROJECTOR = "train.recompute=selective", "train.recompute=full", "freeze=projector_only"
SETTINGS = {
    "qwen3_vl": (
        "freeze=none",
        SELECTIVE,
        FULL,
        PROJECTOR,
        LORA,
        f"{BF16} {LORA}",
        QLORA,
        f"{BF16} {QLORA} {FULL}",
        OFFLOAD,
    ),
    "qwen3_vl_moe": ("freeze=none", f"{LORA} {SELECTIVE}", f"{BF16} freeze=vision", f"{QLORA} {FULL}"),
    "llama4": ("freeze=none", f"{LORA} {FULL}", f"{BF16} {PROJECTOR}"),
    "mllama": ("freeze=none", LORA, f"{BF16} freeze=cross_attention_only {SELECTIVE}"),
    "smolvlm": ("freeze=none", f"{LORA} freeze=vision"),
    "qwen3_5": ("freeze=none", LORA, f"{BF16} {PROJECTOR}"),
    "qwen3_5_moe": (f"{LORA} {FULL}",),
    "gemma4": ("freeze=none", f"{LORA} {SELECTIVE}"),
    "gemma4_e": ("freeze=none", f"{LORA} {FULL}"),
    "gemma4_moe": ("freeze=none", f"{BF16} {PROJECTOR}"),
}
SHORT, LONG = 100, 2000
PEAK_CASES = [
    *((kind, words, length) for kind in SETTINGS for words in SETTINGS[kind] for length in (SHORT, LONG)),
    ("qwen3_vl_tied", "parallel.tp=2", LONG),
    ("qwen3_vl_tied", "parallel.pp=2 train.global_batch=2", LONG),
    ("qwen3_vl_tied", f"parallel.cp=2 {LORA}", LONG),
    ("llama4_maverick", "parallel.tp=2 parallel.ep=2 parallel.etp=1", LONG),
    ("qwen3_5", f"parallel.cp=2 {LORA}", LONG),
]
USUAL_PEAK_CASES = [("qwen3_vl", LORA, SHORT), ("qwen3_vl", LORA, LONG)]


@pytest.fixture(scope="module")
def row_of(tmp_path_factory):
    """row_of(length) is a file whose samples fill rows of about that length, with images."""
    folder = tmp_path_factory.mktemp("rows")

    @functools.cache
    def write(length):
        images = [noise_image(folder / "a.png", 224, 224)] * (1 + length // 500)
        sample = chat("<image>" * len(images) + "x" * (length * 3 // 8), "y" * (length // 4), images=images)
        return write_jsonl(folder / f"{length}.jsonl", [sample] * 2)

    return write


@pytest.mark.parametrize(("kind", "words", "length"), cases(USUAL_PEAK_CASES, PEAK_CASES))
def test_peak_tensor_bytes_are_within_10_percent(kind, words, length, checkpoint, row_of):
    sizes = (f"data.seq_length={2 * length}", "data.max_sample_length=null", "data.pack=false", "train.global_batch=1")
    job = make_job(*fine_tune(checkpoint(kind, "small"), row_of(length)), *sizes, *words.split())

    def measure(grid):
        batches = first_batches(job)
        counts = batches[0].token_count, len(batches[0].image_slots), len(batches[0].supervised)
        return grid.stage, peak_of_steps(lambda: engine_of(job, grid), batches), counts

    ranks = on_grid(job, measure)
    plan, (tokens, image_tokens, supervised) = job.config.plan, ranks[0][2]  # As a user would state the data.
    plan.row_tokens, plan.image_share, plan.supervised_share = tokens, image_tokens / tokens, supervised / tokens
    estimate = planner_of(job, device_of(job.config)).estimate(job.layout, job.config.train.recompute)
    measured = [max(peak for at, peak, _ in ranks if at == stage) for stage in range(job.layout.stages)]
    for stage, peak in zip(estimate.stages, measured, strict=True):
        state = sum(stage[:3])
        print(
            f"{kind} {words}, {tokens} tokens: {peak / 2**20:.0f} MiB, planned {sum(stage) / peak - 1:+.1%}; "
            f"beyond the state {(peak - state) / 2**20:.0f} MiB, planned {sum(stage[3:]) / 2**20:.0f}"
        )
    assert [sum(stage) for stage in estimate.stages] == pytest.approx(measured, rel=0.1)
