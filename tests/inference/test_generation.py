"""Generated tokens, with transformers' `generate` on one prompt at a time as the oracle."""

import json
import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.generation import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import vlmkit
from tests.support.commands import make_job
from tests.support.generation import their_tokens
from tests.support.measuring import KINDS, MOE, fine_tune, on_grid
from tests.support.ranks import run_alone
from tests.support.samples import chat, noise_image, write_video
from vlmkit.config.objectives import Wanted
from vlmkit.data.encoding import task_encoder as encoding
from vlmkit.data.readers.containers.json_files import JsonRecord
from vlmkit.data.readers.formats import parse
from vlmkit.engine.engine import build_chunks
from vlmkit.engine.inputs import task_encoder
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.inference import images, waiting
from vlmkit.inference.generator import Generator
from vlmkit.inference.options import Options
from vlmkit.inference.sampling import probabilities, sampler
from vlmkit.inference.waiting import Completion
from vlmkit.parallel.groups import alone


def our_tokens(model, samples, limit, **options):
    return [answer.tokens for answer in model.generate(samples, max_new_tokens=limit, **options)]


def in_two_slots(model, samples, limits):
    """Each later prompt takes a slot that was another's, beside an answer that is under way."""
    requests = [Completion(model.given(sample, "").prompt, most) for sample, most in zip(samples, limits, strict=True)]
    with alone(model._generator.grid.layout, model._generator.grid.device):
        assert sorted(map(requests.index, model._generator.finished(requests, 2))) == list(range(len(requests)))
    return [request.tokens for request in requests]


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_are_those_of_transformers_alone_and_in_a_batch(kind, checkpoint, prompts, greedy, monkeypatch):
    monkeypatch.setattr(waiting, "_ANSWER_ROOM", 3)  # So that the cache grows several times.
    folder, expected = checkpoint(kind), greedy(kind)

    def check():
        model, limit = vlmkit.load_model(folder), max(map(len, expected))
        assert our_tokens(model, prompts[:1], limit) == expected[:1]
        assert our_tokens(model, prompts, limit) == expected
        limits = [6, 2, 5, 1, 3]
        assert in_two_slots(model, prompts, limits) == [own[:most] for own, most in zip(expected, limits, strict=True)]

    run_alone(check)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_long_answers_are_those_of_transformers(kind, checkpoint, prompts):
    folder = checkpoint(kind)

    def check():
        model, expected = vlmkit.load_model(folder), their_tokens(folder, prompts, 140)
        assert max(map(len, expected)) == 140
        found = our_tokens(model, prompts, 140)
        assert our_tokens(model, prompts, 140, batch_size=1) == found
        for ours, theirs in zip(found, expected, strict=True):
            # transformers' Gemma 4 reads an image token of its own answer as padding.
            stray = [at + 1 for at, each in enumerate(theirs) if each in model.encoder.slot_ids and "gemma" in kind]
            assert ours[: min(stray, default=None)] == theirs[: min(stray, default=None)]

    run_alone(check)


@pytest.mark.parametrize(
    "kind", ["qwen3_vl", *(pytest.param(kind, marks=pytest.mark.exhaustive) for kind in ("qwen3_vl_moe", "qwen3_5"))]
)
def test_tokens_after_video_are_those_of_transformers(kind, checkpoint, tmp_path):
    folder, image = checkpoint(kind), noise_image(tmp_path / "a.png", 70, 131)
    long, short = write_video("long.mp4", 37), write_video("short.mp4", 6, 130, 70)
    samples = [
        chat("<video> then <image>?", images=[image]) | {"videos": [long]},
        chat("<video>Why?") | {"videos": [short]},
    ]

    def check():
        model, expected = vlmkit.load_model(folder), their_tokens(folder, samples, 12)
        assert our_tokens(model, samples, 12, batch_size=1) == our_tokens(model, samples, 12) == expected

    run_alone(check)


def test_an_answer_ends_at_any_end_token_of_the_generation_config(checkpoint, prompts, greedy, tmp_path):
    folder, whole = shutil.copytree(checkpoint("mllama"), tmp_path / "model"), greedy("mllama")
    ends = [whole[1][3], whole[2][7]]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    answers = run_alone(lambda: vlmkit.load_model(folder).generate(prompts, max_new_tokens=12))
    expected = [tokens[: min([tokens.index(end) for end in ends if end in tokens], default=12)] for tokens in whole]
    assert [answer.tokens for answer in answers] == expected
    assert [answer.cut for answer in answers] == [len(tokens) == 12 for tokens in expected]


def test_the_tower_runs_once_and_each_later_pass_takes_one_token_for_each_prompt(checkpoint, prompts):
    folder = checkpoint("mllama")

    def count():
        model, towers, lengths = vlmkit.load_model(folder), [], []
        (chunk,) = model._generator.chunks
        chunk.vision_model.register_forward_hook(lambda *details: towers.append(1))
        chunk.language_model.register_forward_hook(lambda module, inputs, hidden: lengths.append(len(hidden)))
        model.generate(prompts, max_new_tokens=4)
        return len(towers), lengths[1:]

    assert run_alone(count) == (1, [5, 5, 5])


def test_an_image_that_questions_share_is_encoded_once_unless_it_is_forgotten_or_a_data_step_may_change_it(
    checkpoint, prompts, greedy, monkeypatch
):
    folder, expected, load = checkpoint("mllama"), [tokens[:2] for tokens in greedy("mllama")], encoding.load_image

    def check():
        model, encoded, decoded = vlmkit.load_model(folder), [], []
        (chunk,) = model._generator.chunks
        chunk.vision_model.register_forward_pre_hook(lambda _, inputs: encoded.append(inputs[0].images.features))
        monkeypatch.setattr(encoding, "load_image", lambda *details: decoded.append(1) or load(*details))

        def images_encoded(times=1):
            encoded.clear()
            assert our_tokens(model, prompts * times, 2, batch_size=1) == expected * times
            return sum(encoded)

        assert images_encoded() == len(decoded) == 3  # They are shown seven times.
        assert images_encoded(times=2) == 3  # Ten prompts are more than a window.
        monkeypatch.setattr(images, "_KEPT_BYTES", 0)
        assert 3 < images_encoded(times=2) < 14
        model._generator._data_step = lambda batch, device: batch.to(device)
        assert images_encoded() == 7

    run_alone(check)


def test_a_step_copies_nothing_of_the_cache(checkpoint):
    """So it makes as many bytes of tensors after a long prompt as after a short one, but for a mask."""
    folder = checkpoint("qwen3_vl")

    class Counting(TorchDispatchMode):
        made = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and not function._schema.returns[0].alias_info:
                self.made += result.nbytes
            return result

    def bytes_of_a_step(model, words):
        generator, totals = model._generator, []
        requests = [Completion(model.given(chat("a " * (words + n)), "").prompt, 3) for n in range(2)]
        with alone(generator.grid.layout, generator.grid.device), Counting() as counting:
            generator.answer(requests, lambda: totals.append(counting.made))
        return totals[2] - totals[1]

    def check():
        model = vlmkit.load_model(folder)
        assert bytes_of_a_step(model, 200) < 1.05 * bytes_of_a_step(model, 1)

    run_alone(check)


def test_a_loaded_model_calls_no_collective_as_the_groups_that_it_was_built_with_are_gone(checkpoint, prompts):
    folder, namespaces = checkpoint("llama4"), set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            namespaces.add(function.namespace)
            return function(*arguments, **options or {})

    def record():
        model = vlmkit.load_model(folder)
        with Recording():
            model.generate(prompts[:2], max_new_tokens=2)
        return namespaces

    assert run_alone(record) == {"aten"}


LAYOUTS = {
    "tp": "parallel.tp=2 parallel.sp=false",
    "sp": "parallel.tp=2",
    "pp": "parallel.pp=2",
    "vpp": "parallel.pp=2 parallel.vpp=2",
    "cp": "parallel.cp=2",
    "encoder_pp": "parallel.encoder_pp=1",
    "dp": "launcher.devices=3",
    "sp+cp+pp": "parallel.tp=2 parallel.cp=2 parallel.pp=2",
    "ep": "parallel.ep=2 launcher.devices=4",
    "etp": "parallel.etp=2",
    "ep+pp": "parallel.ep=2 parallel.pp=2",
    "ep+capacity": "parallel.ep=2 model.capacity_factor=0.5 model.pad_to_capacity=true",
}
USUAL = {("mllama", "cp"), ("qwen3_vl_tied", "vpp"), ("qwen3_vl_tied", "dp"), ("qwen3_vl_moe", "ep+capacity")}


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        pytest.param(kind, layout, marks=[] if (kind, layout) in USUAL else pytest.mark.exhaustive)
        for kind in ("qwen3_vl_tied", "qwen3_vl_moe", "llama4", "mllama", "qwen3_5")
        for layout in LAYOUTS
        if kind in MOE or not layout.startswith(("ep", "etp"))
    ],
)
def test_each_layout_generates_the_same_while_ranks_finish_early_or_have_no_prompt(
    kind, layout, checkpoint, chats, prompts, greedy
):
    job = make_job(*fine_tune(checkpoint(kind), chats), "train.global_batch=12", *LAYOUTS[layout].split())
    expected, limits = greedy(kind), [10, 2, 12, 1, 5]
    shares = {1: [range(5)], 2: [range(5), []], 3: [[0, 1, 2], [], [3, 4]], 4: [[0, 2], [1], [], [3, 4]]}[job.layout.dp]

    def answer(grid):
        encoder, own, requests = task_encoder(job), shares[grid.decoder.dp.rank()], []
        for number in own:
            sample = parse(
                JsonRecord("", 1, 0, 0, json.dumps(prompts[number])), "", job.config.data, Wanted(needs_answer=False)
            ).sample
            requests.append(Completion(encoder.encode_prompt(sample, len(sample.turns)), limits[number]))
        chunks = build_chunks(job, grid, starting_weights(job))
        assert set(Generator(chunks, encoder, encoder.end_ids).finished(requests, slots=2)) == set(requests)
        assert [request.tokens for request in requests] == [expected[number][: limits[number]] for number in own]
        assert chunks[0].config.moe_expert_capacity_factor == job.config.model.capacity_factor

    on_grid(job, answer)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.7, 512, 1.0), (1.0, 5, 1.0), (1.3, 40, 0.6), (1, 9, 1e-6)]
)
def test_sampling_probabilities_are_those_of_transformers(temperature, top_k, top_p):
    logits = scores = 3 * torch.randn(1, 512, generator=torch.Generator().manual_seed(0))
    for warper in (TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    ours = probabilities(logits[0], Options(temperature=temperature, top_k=top_k, top_p=top_p))
    torch.testing.assert_close(ours.float(), scores[0].softmax(0))
    assert torch.equal(ours > 0, scores[0].isfinite())


def test_tokens_are_drawn_as_often_as_their_probabilities_say():
    draw, logits = sampler(Options(top_k=3, seed=0), 0), torch.tensor([0.02, 0.5, 0.03, 0.1, 0.35]).log()
    shares = torch.tensor([draw(logits) for _ in range(2000)]).bincount() / 2000
    assert shares.tolist() == pytest.approx([0, 0.5 / 0.95, 0, 0.1 / 0.95, 0.35 / 0.95], abs=0.035)  # 3 sigma.
    assert shares[0] == shares[2] == 0


def test_a_seed_repeats_samples_whatever_the_batch_size(checkpoint, prompts):
    folder, twice = checkpoint("qwen3_vl"), [prompts[0], prompts[0]]

    def check():
        model = vlmkit.load_model(folder)
        first = our_tokens(model, twice, 6, temperature=1.0, seed=1)
        assert first == our_tokens(model, twice, 6, temperature=1.0, seed=1, batch_size=1) and first[0] != first[1]
        assert first != our_tokens(model, twice, 6, temperature=1.0, seed=2)

    run_alone(check)
