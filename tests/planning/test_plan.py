"""`vlmkit plan`, its search, and `parallel=auto`."""

import dataclasses
import itertools
import json
import subprocess
import sys

import pytest
from megatron.core.pipeline_parallel.schedules import get_schedule_table

from tests.support.commands import make_job, vlmkit
from vlmkit.base.errors import InputError
from vlmkit.base.hardware import Gpu
from vlmkit.config.compose import compose
from vlmkit.config.files import to_yaml
from vlmkit.config.schema import Layout, ParallelConfig
from vlmkit.job.job import Task
from vlmkit.planning import devices, estimate
from vlmkit.planning.devices import GPUS, known_gpu
from vlmkit.planning.estimate import planner_of
from vlmkit.planning.layout import check_batch, check_degrees, settle_layout
from vlmkit.planning.search import Search
from vlmkit.resolve import fit, machine
from vlmkit.resolve.plan import plan
from vlmkit.resolve.settle import resolve, settle


@pytest.fixture
def gpus(monkeypatch):
    """gpus(count, GiB) puts them in this machine."""

    def install(count, memory):
        for module in (devices, fit, machine):
            monkeypatch.setattr(module, "visible_gpus", lambda: (Gpu("NVIDIA H100", memory << 30),) * count)

    return install


def test_mavericks_plan_needs_no_torch_and_no_hub():
    code = (
        "import sys; from vlmkit.cli.main import main; main(['plan', 'recipe=llama4_maverick', '--json']); "
        "assert not {'torch', 'transformers', 'huggingface_hub', 'numpy'} & set(sys.modules)"
    )
    facts = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert facts["parameters"] == facts["trainable_parameters"] == 401_583_781_376
    assert (facts["devices"], facts["fits"], len(facts["layouts"])) == (512, True, 5)
    assert facts["checkpoint_bytes"] == 14 * facts["parameters"]
    (stage,) = facts["stages"]
    parts = sum(size for name, size in stage.items() if name not in ("layers", "peak_bytes"))
    assert parts == pytest.approx(facts["peak_bytes"], abs=4)


@pytest.mark.parametrize(
    "words",
    [
        "recipe=qwen3_vl_30b_a3b plan.gpu=a100-40",
        "recipe=qwen3_vl_8b train.global_batch=2",
        "recipe=llama4_omni_8b parallel=auto",
        "recipe=qwen3_vl_32b peft=lora launcher.nodes=1 launcher.devices=4 parallel.overlap=false",
    ],
)
def test_pasted_overrides_give_the_layout_that_was_ranked(words):
    layouts = plan(words.split())["layouts"]
    times = [each["estimated_step_seconds"] for each in layouts]
    assert len(times) == 5 and times == sorted(times)
    for each in layouts:
        pasted = plan([*(word for word in words.split() if "plan.gpu" not in word), *each["overrides"]])
        assert pasted["fits"] and (pasted["layout"], pasted["peak_bytes"]) == (each["layout"], each["peak_bytes"])


def test_the_search_leaves_room_for_a_row_of_images_unless_their_share_is_stated():
    def survives(*words):
        overrides = plan(["recipe=qwen3_vl_30b_a3b", *words])["layouts"][0]["overrides"]
        return plan(["recipe=qwen3_vl_30b_a3b", *overrides, "plan.image_share=1"])["fits"]

    assert survives() and not survives("plan.image_share=0.5")


@pytest.mark.parametrize("gpu", ["h100", "a100-40"])
def test_the_search_is_no_worse_than_trying_every_plain_layout(gpu):
    job = settle(["recipe=qwen3_vl_8b", "plan.image_share=0.5"], for_plan=True)
    planner, times = planner_of(job, GPUS[gpu]), []
    for tp, cp, pp, recompute in itertools.product(*[(1, 2, 4, 8)] * 3, ("none", "selective", "full")):
        if tp * cp * pp <= 8:
            parallel = ParallelConfig(tp=tp, cp=cp, pp=pp)
            check_degrees(parallel, job.architecture, "")
            tried = planner.estimate(settle_layout(parallel, job.architecture, 8), recompute, exact=False)
            times += [tried.seconds] * tried.fits
    (best,) = Search(planner, {}).best(8, 1)
    check_batch(job.config.train, best.layout)
    assert best.seconds <= min(times)


def test_the_first_stage_gets_fewer_layers_the_more_the_tower_has_to_do():
    def first_stage(share):
        facts = plan(["recipe=qwen3_vl_32b", "parallel.pp=4", "parallel.vpp=1", f"plan.image_share={share}"])
        splits = [word for word in facts["layouts"][0]["overrides"] if "pp_layers" in word]
        return json.loads(splits[0].partition("=")[2])[0] if splits else 16

    assert first_stage(0.9) < first_stage(0.3) < first_stage(0)


def test_where_nothing_fits_it_names_the_fewest_devices_and_what_training_less_changes():
    words = ["recipe=qwen3_vl_32b", "launcher.nodes=1", "launcher.devices=2"]
    facts = plan(words)
    assert not facts["fits"] and not facts["layouts"]
    fewest = {each["change"]: each for each in facts["fewest"]}
    assert fewest["peft=lora"]["devices"] < fewest[None]["devices"]
    assert all(plan([*words, *fewest[change]["overrides"]])["fits"] for change in (None, "peft=lora"))
    assert fewest[None]["devices"] * GPUS["h100"].memory > 18 * facts["parameters"]
    fewer = fewest[None]["nodes"] - 1
    assert not plan(
        ["recipe=qwen3_vl_32b", f"launcher.nodes={max(1, fewer)}", f"launcher.devices={8 if fewer else 7}"]
    )["layouts"]


def test_traffic_flops_and_the_bubble_follow_from_the_shapes():
    text = ["recipe=qwen3_vl_8b", "plan.image_share=0", "plan.supervised_share=1", "train.recompute=none"]
    facts = plan([*text, "freeze=language_only", "parallel.tp=2", "parallel.pp=2", "plan.sample_tokens=8192"])
    layers, tokens, hidden, micro_batches = 36, 8192, 4096, 64
    assert facts["pipeline_bubble"] == 1 / (micro_batches + 1)
    # In each pass of a layer, two gathers and two scatters each send half of the bf16 hidden states.
    assert facts["sent_bytes"]["tp"] == micro_batches * layers // 2 * 2 * 4 * tokens * hidden
    assert facts["sent_bytes"]["pp"] == micro_batches * tokens * hidden
    assert facts["sent_bytes"]["dp"] == pytest.approx(facts["trainable_parameters"] / 4 * (4 + 2) / 2, rel=1e-3)
    per_token = 6 * (facts["trainable_parameters"] - 151_936 * hidden) + 6 * layers * hidden * tokens
    assert facts["flops_per_step"] == pytest.approx(128 * tokens * per_token, rel=1e-3)


@pytest.mark.parametrize(("stages", "vpp", "micro_batches"), [(2, 2, 2), (2, 3, 8), (4, 2, 4), (3, 4, 12)])
def test_the_micro_batches_in_flight_are_those_of_megatrons_schedule(stages, vpp, micro_batches):
    turns = [chunk for _, chunk in get_schedule_table(micro_batches, vpp, stages)]
    for stage, heavy in itertools.product(range(stages), range(vpp)):
        sizes, held, most = [1 + 9 * (chunk == heavy) for chunk in range(vpp)], 0, 0
        ahead = (stages - stage - 1) * 2 + (vpp - 1) * stages
        for turn, chunk in enumerate(turns):
            most = max(most, held := held + sizes[chunk])
            held -= sizes[-1 - turns[turn - ahead]] if turn >= ahead else 0
        moments = estimate._in_flight(stages, vpp, micro_batches, stage)
        assert max(sum(n * size for n, size in zip(counts, sizes, strict=True)) for counts in moments) == most


def test_a_batch_too_small_for_the_recipes_cluster_is_planned_on_part_of_it():
    assert plan(["recipe=llama4_omni_8b", "train.global_batch=1"])["devices"] == 1


def test_the_text_says_what_is_assumed_estimated_and_allowed_for():
    outcome = vlmkit("plan", "recipe=qwen3_vl_8b", "--gpu", "24GB", "parallel.tp=2")
    assert outcome.status == 0
    for phrase in ("8 x GPU of 24 GiB", "50% image tokens", "allowance", "Does not fit", "estimated", "peft=lora"):
        assert phrase in outcome.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan.gpu=h1000", "plan.gpu=h1000 is not known; use a100-40"),
        ("plan.gpu=h100-40", "a memory size such as 24GB"),
        ("plan.gpu=0.001GB", "a memory size such as 24GB"),
        ("plan.gpu=h100 launcher.accelerator=cpu", "keep one"),
        ("plan.image_share=50", "a share of 1 or less"),
        ("parallel.tp=3", "use 1, 2, 4 or 8"),
        ("parallel=auto launcher.nodes=37", "finds no layout"),
    ],
)
def test_bad_input_names_the_way_out(words, message):
    with pytest.raises(InputError, match=message):
        plan(["recipe=qwen3_vl_8b", *words.split()])


def test_gpus_are_known_as_nvidia_smi_names_them():
    names = ("NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe", "NVIDIA H100 80GB HBM3", "NVIDIA L40S")
    assert [known_gpu(name) for name in names] == [GPUS[key] for key in ("a100-40", "a100-80", "h100", "l40s")]
    assert not any(map(known_gpu, ("NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA RTX A1000", "")))


def test_train_refuses_by_the_plans_figure_unless_overruled(gpus):
    words = ["recipe=qwen3_vl_8b", "train.recompute=none", "data.seq_length=32768"]
    gpus(8, 80)
    with pytest.raises(InputError) as error:
        resolve(compose(words), download=False)
    assert f"needs {plan(words)['needed_bytes'] / 2**30:.1f} GiB" in str(error.value)
    assert "data.seq_length=32768 parallel=auto" in str(error.value)
    for way_out in ("launcher.check_fit=false", "plan.row_tokens=2048"):
        assert resolve(compose([*words, way_out]), download=False).layout.tp == 2


def test_auto_takes_the_plans_first_layout_says_so_and_keeps_typed_keys(gpus, capsys):
    gpus(8, 40)
    job = resolve(compose(["recipe=qwen3_vl_8b", "parallel=auto"]), download=False)
    first = plan(["recipe=qwen3_vl_8b", "plan.gpu=40GB"])["layouts"][0]
    assert (str(job.layout), job.config.train.recompute) == (first["layout"], first["recompute"])
    assert f"parallel=auto chose parallel.tp={job.layout.tp}" in capsys.readouterr().err
    typed = settle(["recipe=qwen3_vl_8b", "parallel=auto", "parallel.tp=8", "train.recompute=full"])
    assert (typed.layout.tp, typed.config.train.recompute) == (8, "full") and job.layout.tp != 8
    assert settle(["recipe=qwen3_vl_8b", "parallel=auto"], Task.VERIFY).layout.tp == job.layout.tp


def test_a_resume_keeps_autos_layout_wherever_that_can_run(gpus):
    words = ["recipe=qwen3_vl_8b", "parallel=auto"]

    def chosen(job):
        return dataclasses.replace(job.layout, dp=1), job.config.train.recompute

    gpus(8, 40)
    first = settle(words)
    first.run.checkpoint(1).mkdir(parents=True)
    first.run.config.write_text(to_yaml(first.config))
    gpus(16, 140)
    assert chosen(settle(words)) == chosen(first) != chosen(settle([*words, "run.dir=new"]))
    gpus(2, 140)
    moved = settle(words)
    assert moved.layout.world == 2 and not fit.shortfall(moved)


def test_auto_on_cpu_is_one_rank_or_data_parallel():
    layers = make_job("recipe=demo").layout.stage_layers
    assert make_job("recipe=demo", "parallel=auto").layout == Layout(layers)
    assert make_job("recipe=demo", "parallel=auto", "launcher.devices=2", "train.micro_batch=2").layout.dp == 2
