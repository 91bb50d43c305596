"""The cases of the acceptance run. transformers always runs on the CPU, so it shares no kernel with what it judges."""

import contextlib
import functools
import gc
import itertools
import json
import math
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from megatron.core.transformer import TransformerConfig

import vlmkit
from tests.acceptance.runner import Figure
from tests.support.generation import their_inputs, write_prompts
from tests.support.peaks import PEAK_TOLERANCE, full_row_words, planned_peak, take_two_steps
from tests.support.resources import LiveBytes
from vlmkit.config.keys import with_keys
from vlmkit.data.batch import Segments
from vlmkit.engine.backend_choice import attention_kernels
from vlmkit.job.job import Task
from vlmkit.nn.backend import load_backend
from vlmkit.nn.delta_rule import DeltaInputs, delta_rule
from vlmkit.nn.linear import linear
from vlmkit.nn.rows import summed_rows
from vlmkit.parallel import groups
from vlmkit.parallel.accelerator import accelerator_of
from vlmkit.resolve.settle import job_of, settle
from vlmkit.runs.run import PACKAGES
from vlmkit.specs.layers import Attention
from vlmkit.verification.measure import LOSS_TOLERANCE, NOISE_MARGIN, compare_with_noise, measure
from vlmkit.verification.oracle import load_oracle, measure_transformers
from vlmkit.verification.run import on_fixture

BF16 = torch.bfloat16
LOGIT_TOLERANCE = 1e-4
FAMILIES = {
    "Qwen3-VL": "recipe=qwen3_vl_2b",
    "Qwen3-VL MoE": "recipe=qwen3_vl_30b_a3b",
    "Qwen3.5": "recipe=qwen3_5_2b",
    "Gemma 4 E": "recipe=gemma4_e2b",
    "Gemma 4 MoE": "recipe=gemma4_26b_a4b",
    "Llama 4": "recipe=llama4_scout",
    "Llama 3.2 Vision": "recipe=mllama_11b",
    "SmolVLM": "recipe=smolvlm_256m",
}
ATTENTIONS = {
    "64, causal": Attention(9, 3, 64),
    "128, causal": Attention(32, 8, 128),
    "128, cross": Attention(32, 8, 128, causal=False, windowed=True),
    "64, tower": Attention(12, 12, 64, causal=False),
    "72, tower": Attention(16, 16, 72, causal=False),
    "80, tower": Attention(16, 16, 80, causal=False, windowed=True),
    "88, tower": Attention(16, 16, 88, causal=False),
}


class Bench(NamedTuple):
    accelerator: str
    backend: str

    @property
    def on_gpu(self):
        return self.accelerator == "cuda"

    @property
    def device(self):
        return groups.local_device(self.accelerator)

    @property
    def words(self):
        return [f"launcher.accelerator={self.accelerator}", f"model.backend={self.backend}"]

    @property
    def alone(self):
        return [*self.words, "parallel=single", "launcher.devices=1", "freeze=none"]

    def small_job(self, recipe, **keys):
        """On the small random checkpoint and the chats of `verify`."""
        job = on_fixture(settle([*recipe.split(), *self.alone], Task.VERIFY))
        return job_of(with_keys(job.config, {"train.precision": "bf16", "model.router_loss": 0.0} | keys), job.task)

    @contextlib.contextmanager
    def joined(self, job=None):
        layout = (job or settle(["recipe=demo", *self.alone])).layout
        with groups.alone(layout, self.device) as grid:
            yield grid


def cases(accelerator, backend):
    listed = {f"Packed attention, heads of {name}": (attention, spec) for name, spec in ATTENTIONS.items()}
    if backend == "torch":  # Both backends use these.
        listed |= {"An expert with no tokens": (idle_expert,), "Sums over a token's experts": (expert_sums,)}
        listed["The packed delta rule"] = (delta_net,)
    listed |= {f"{name} against transformers, bf16": (family, recipe) for name, recipe in FAMILIES.items()}
    listed |= {"Fused kernels against transformers, bf16": (family, f"{FAMILIES['Qwen3-VL MoE']} train.compile=true")}
    if backend == "torch":
        listed["QLoRA against transformers, bf16"] = (family, f"{FAMILIES['Qwen3-VL MoE']} peft=qlora")
    listed |= {f"Generation, {name}": (generation, recipe) for name, recipe in FAMILIES.items()}
    listed |= {
        "Data workers, pinned on a GPU": (workers,),
        "Planned peak, whole model": (peak, "peft=none"),
        "Planned peak, LoRA": (peak, "peft=lora"),
        **({"Planned peak, QLoRA": (peak, "peft=qlora")} if backend == "torch" else {}),
        "Planned peak, offloaded": (peak, "optim.offload=true"),
        "An offloaded optimizer": (offloaded,),
        "vlmkit verify, with a save and a resume": (verify,),
    }
    bench = Bench(accelerator, backend)
    return {title: functools.partial(case, bench, *details) for title, (case, *details) in listed.items()}


def describe(accelerator):
    names = [*PACKAGES, *(["transformer-engine"] if sys.modules.get("transformer_engine") else [])]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in names)
    if accelerator == "cpu":
        return f"A rehearsal on the CPU. Python {platform.python_version()}, {versions}"
    gpu, query = torch.cuda.get_device_properties(0), ["nvidia-smi", "--query-gpu=driver_version", "--format=csv"]
    driver = subprocess.run(query, capture_output=True, text=True).stdout.strip().rpartition("\n")[2]
    return (
        f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}, driver {driver}, "
        f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}\n"
        f"Python {platform.python_version()}, {versions}\nAttention: {attention_kernels()}"
    )


def _against_plain(ours, plain, inputs):
    """The worst error of the output and the gradients, over that of the plain formula in bf16. Both against fp32."""

    def results(function, dtype):
        own = [each.to(dtype).detach().requires_grad_() for each in inputs]
        with accelerator_of(own[0].device).fast_products(dtype):
            output = function(*own)
            upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(output)
            return [each.float() for each in (output.detach(), *torch.autograd.grad(output, own, upstream))]

    found = zip(results(ours, BF16), results(plain, BF16), results(plain, torch.float32), strict=True)
    ratios = torch.stack([(mine - exact).norm() / (noisy - exact).norm() for mine, noisy, exact in found])
    return Figure("error over bf16's own", ratios.max().item(), NOISE_MARGIN)


def attention(bench, spec):
    lengths = [1, 127, 2049 if bench.on_gpu else 257, 3, 130]
    key_lengths = lengths[::-1] if spec.windowed else lengths
    queries, keys = (Segments.of(each).to(bench.device) for each in (lengths, key_lengths))

    def one_sample(query, key, value):
        key, value = (each.repeat_interleave(spec.heads // spec.kv_heads, dim=1) for each in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query, key) / math.sqrt(spec.head_dim)
        if spec.causal:
            scores = scores + torch.full_like(scores[0], -math.inf).triu(1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), value)

    def plain(query, key, value):
        return torch.cat(list(map(one_sample, query.split(lengths), key.split(key_lengths), value.split(key_lengths))))

    with bench.joined():
        sizes = {"num_attention_heads": spec.heads, "num_query_groups": spec.kv_heads, "kv_channels": spec.head_dim}
        config = TransformerConfig(
            num_layers=1, hidden_size=spec.width, params_dtype=BF16, bf16=True, attention_dropout=0.0, **sizes
        )
        kernel = load_backend(bench.backend).attention_kernel(config, spec.heads, spec.kv_heads, spec)
        shapes = [(sum(lengths), heads, spec.head_dim) for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        inputs = [torch.randn(shape, device=bench.device, dtype=BF16) for shape in shapes]
        return _against_plain(lambda *heads: kernel(*heads, queries, keys), plain, inputs)


def delta_net(bench):
    """flash-linear-attention's kernels, where it is installed, against torch's form on each sample alone."""
    lengths, size = [1, 127, 2049 if bench.on_gpu else 257, 3, 130], 128

    def rule(mixed, rate, step, taps):
        return DeltaInputs(mixed, rate, -0.1 * step.float().sigmoid(), taps, size)

    def plain(*inputs):
        samples = zip(*(each.split(lengths) for each in inputs[:3]), lengths, strict=True)
        with mock.patch("vlmkit.nn.delta_rule.has_fla", return_value=False):
            return torch.cat([delta_rule(rule(*own, inputs[3]), Segments.of([length]))[0] for *own, length in samples])

    torch.manual_seed(0)
    shapes = (sum(lengths), 4, 4 * size), (sum(lengths), 4, 2), (sum(lengths), 4, 2), (4, 4 * size, 4)
    inputs = [torch.randn(shape, device=bench.device, dtype=BF16) for shape in shapes]
    return _against_plain(lambda *each: delta_rule(rule(*each), Segments.of(lengths))[0], plain, inputs)


def idle_expert(bench):
    counts, (outputs, width) = [0, 162, 0, 513, 7, 0], (1536, 2048) if bench.on_gpu else (48, 64)
    torch.manual_seed(0)
    rows = torch.randn(sum(counts), width, device=bench.device, dtype=BF16)
    matrices = torch.randn(len(counts), outputs, width, device=bench.device, dtype=BF16)
    ends = torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device=bench.device)

    def ours(rows, matrices):
        spoiled = [torch.full_like(matrices, math.nan) for _ in range(4)]
        del spoiled  # The allocator hands this memory to the gradient.
        return linear(rows, matrices, ends=ends)

    def plain(rows, matrices):
        return torch.cat([own @ matrix.T for own, matrix in zip(rows.split(counts), matrices, strict=True)])

    return _against_plain(ours, plain, [rows, matrices])


def expert_sums(bench):
    (tokens, width), top_k = (8192, 2048) if bench.on_gpu else (64, 32), 8
    torch.manual_seed(0)
    rows = torch.randn(top_k, tokens, width, device=bench.device, dtype=BF16)
    index = torch.arange(tokens, device=bench.device).repeat(top_k)
    in_order = functools.reduce(torch.add, rows.float()).bfloat16()
    return Figure("entries unlike fp32's", (summed_rows(rows.flatten(0, 1), index, tokens) != in_order).sum().item(), 0)


def _in_transformers(job, dtype):
    """Routed by token id, as ours is, since one flipped expert would drown all else."""
    model, choices = load_oracle(Path(job.config.model.pretrained), dtype), []

    def note_tokens(module, args, inputs):
        choices[:] = [inputs["input_ids"].T + layer + 1 for layer in job.architecture.decoder.expert_layers]

    def pinned(scores, k, dim):
        chosen = (choices.pop(0) + torch.arange(k)) % scores.shape[dim]
        return scores.gather(dim, chosen), chosen

    model.register_forward_pre_hook(note_tokens, with_kwargs=True)
    with mock.patch.object(torch, "topk", pinned):
        return measure_transformers(job, model)


def family(bench, recipe):
    job = bench.small_job(recipe)
    with bench.joined(job) as grid:
        ours = measure(job, grid, steps=1, pin_routing=True)
        found = compare_with_noise("", ours, _in_transformers(job, torch.float32), _in_transformers(job, BF16))
    assert found.passed, f"first differs in {found.first_mismatch}"
    return Figure("worst gradient's error over bf16's own", found.gradient_difference * NOISE_MARGIN, NOISE_MARGIN)


def _their_logits(model, inputs, tokens):
    """Return [tokens, vocabulary]: what transformers predicts at each step of an answer that it is made to give."""
    start = inputs["input_ids"].shape[1]
    output = model.generate(
        **inputs.to(model.dtype),
        max_new_tokens=len(tokens),
        prefix_allowed_tokens_fn=lambda _, so_far: [tokens[len(so_far) - start]],
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).float()


def generation(bench, recipe):
    """Rounding may pick another token, but none that transformers rates far below its best. Experts run in fp32."""
    job = bench.small_job(recipe)
    folder, in_bf16 = Path(job.config.model.pretrained), not job.architecture.decoder.experts
    prompts = write_prompts(Path.cwd())[:3]
    model = vlmkit.load_model(folder, *bench.words, dtype="bf16" if in_bf16 else "fp32")
    answers = [answer.tokens for answer in model.generate(prompts, max_new_tokens=12)]
    assert any(answers), "every answer is empty"
    processor, exact = transformers.AutoProcessor.from_pretrained(folder), load_oracle(folder)
    noisy, shortfall, noise = load_oracle(folder, BF16), 0.0, 0.0
    for prompt, tokens in filter(all, zip(prompts, answers, strict=True)):
        logits = _their_logits(exact, their_inputs(processor, prompt), tokens)
        shortfall = max(shortfall, (logits.amax(dim=1) - logits[range(len(tokens)), tokens]).max().item())
        if in_bf16:
            errors = _their_logits(noisy, their_inputs(processor, prompt), tokens) - logits
            noise = max(noise, errors.abs().max().item())
    return Figure("logit below the best", shortfall, NOISE_MARGIN * noise if in_bf16 else LOGIT_TOLERANCE)


def workers(bench):
    """At a rate of zero the model stays as it is, so the losses depend on the data alone."""
    losses = []
    for count in (0, 2):
        job = bench.small_job(FAMILIES["Qwen3-VL"], **{"data.workers": count, "optim.lr": 0.0, "optim.min_lr": None})
        with bench.joined(job) as grid:
            losses.append(torch.tensor(measure(job, grid, steps=3).losses, dtype=torch.float64))
    return Figure("losses' difference", (losses[1] / losses[0] - 1).abs().max().item(), LOSS_TOLERANCE)


def offloaded(bench):
    losses = []
    for offload in (False, True):
        job = bench.small_job(FAMILIES["Qwen3-VL"], **{"optim.offload": offload, "train.precision": "fp32"})
        with bench.joined(job) as grid:
            losses.append(torch.tensor(measure(job, grid, steps=3).losses, dtype=torch.float64))
    return Figure("losses' difference", (losses[1] / losses[0] - 1).abs().max().item(), LOSS_TOLERANCE)


def peak(bench, method):
    size = full_row_words(Path.cwd(), is_real=bench.on_gpu)
    job = settle([*size, *bench.alone, method, "train.precision=bf16", "data.workers=0"])
    gc.collect()
    with bench.joined(job) as grid, contextlib.nullcontext() if bench.on_gpu else LiveBytes() as live:
        if bench.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() if bench.on_gpu else 0
        counts = take_two_steps(job, grid)
        measured = torch.cuda.max_memory_allocated() - before if bench.on_gpu else live.peak
    planned = planned_peak(job, *counts)
    name = f"{planned / 2**30:.3g} GiB planned, {measured / 2**30:.3g} measured: off by"
    return Figure(name, abs(planned / measured - 1), PEAK_TOLERANCE)


def verify(bench):
    """The demo's real width is one that a CPU takes in seconds."""
    gc.collect()
    torch.cuda.empty_cache()
    recipe = FAMILIES["Qwen3-VL MoE"] if bench.on_gpu else "recipe=demo"
    command = [sys.executable, "-m", "vlmkit", "verify", recipe, *bench.alone, "verify.real_width=true", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stderr, file=sys.stderr)
    assert done.returncode == 0, (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
    return Figure("resumed loss's difference", json.loads(done.stdout)["real_width"]["loss_difference"], LOSS_TOLERANCE)
