"""No sample is lost, doubled or split, whatever the ranks, the workers or the blend."""

import functools
import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml

from benchmarks.balance import heavy_tailed_mix, slowest_over_mean
from tests.support.commands import make_job, train_on_ranks, vlmkit
from tests.support.data import conversations, encode_all, energon_dataset, model_words, open_data, typed_as
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.base.errors import InputError
from vlmkit.data import order
from vlmkit.data.loader import Share, StepLoader
from vlmkit.data.order import Cursor, Quota, RowPlan, deal
from vlmkit.data.pools import Costs


def numbered(name, count, start=0):
    samples = [chat("q" * (number % 23), f"{name}{number}") for number in range(start, start + count)]
    return write_jsonl(Path(f"{name}.jsonl"), samples)


def answers(corpus):
    return [sample.turns[-1]["parts"][0] for sample in conversations(corpus)]


def epoch_of(plan, epoch):
    return [number for row, cursor in plan.rows(Cursor()) if cursor.epoch == epoch for number in row]


@pytest.mark.parametrize("seed", range(40))
def test_random_plans_hold_each_sample_once_and_resume_anywhere(monkeypatch, seed):
    monkeypatch.setattr(order, "WINDOW", 32)
    rng = np.random.RandomState(seed)
    lengths, capacity = rng.randint(2, 70, rng.randint(1, 150)), [64, 64, None][seed % 3]
    plan = RowPlan(lengths, capacity, seed if seed % 4 else None, epochs=2)
    for epoch in range(2):
        assert sorted(epoch_of(plan, epoch)) == list(range(len(lengths)))
    steps = list(plan.steps(Cursor(), global_batch := rng.randint(1, 9)))
    assert all(len(row) == 1 or lengths[row].sum() <= capacity for rows, _ in steps for row in rows)
    stop = rng.randint(len(steps))
    assert list(plan.steps(steps[stop][1], global_batch)) == steps[stop + 1 :]
    hands = deal(steps[0][0], lengths, rng.randint(1, 6))
    assert sorted(itertools.chain(*hands)) == sorted(steps[0][0])
    assert max(map(len, hands)) - min(map(len, hands)) <= 1


def test_packs_of_mixed_lengths_are_97_percent_full():
    lengths = np.random.RandomState(0).lognormal(6, 1, 20_000).clip(8, 8192).astype(int)
    rows = sum(1 for _ in RowPlan(lengths, 8192, 0, epochs=1).rows(Cursor()))
    assert lengths.sum() / (rows * 8192) >= 0.97


@pytest.mark.parametrize(("count", "ranks", "workers"), [(70, 1, 0), (70, 3, 2), (2, 4, 1)])
def test_loaders_deliver_each_sample_whole_with_its_own_labels(qwen, count, ranks, workers):
    encoder, corpus = open_data(*qwen, f"data.train={numbered('a', count)}")
    plan, found = RowPlan(corpus.lengths, 100, seed=1, epochs=1), []
    loaders = [StepLoader(corpus, encoder, plan, Share(2 * ranks, 2, rank, ranks), workers) for rank in range(ranks)]
    for shares, (rows, _) in zip(zip(*loaders, strict=True), plan.steps(Cursor(), 2 * ranks), strict=True):
        assert len({len(share.micro_batches) for share in shares}) == 1
        lines = [int(source.rpartition(":")[2]) for share in shares for source in share.sources]
        assert sorted(lines) == sorted(number + 1 for row in rows for number in row)
        for batch in (batch for share in shares for batch in share.outlines):
            for start, end in itertools.islice(
                itertools.pairwise(batch.samples.boundaries.tolist()), batch.sample_count
            ):
                own = (batch.supervised.index >= start) & (batch.supervised.index < end)
                assert batch.positions[start:end, 0].tolist() == list(range(end - start))
                found.append(tuple(map(encoder.processor.decode, (batch.tokens[start:end], batch.labels[own]))))
    whole = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\na{}<|im_end|>\n"
    assert sorted(found) == sorted((whole.format("q" * (n % 23), n), f"a{n}<|im_end|>") for n in range(count))


def test_one_epoch_on_more_ranks_than_samples_gives_the_step_of_one_rank(qwen):
    words = [*qwen, f"data.train={numbered('a', 2)}", "data.pack=false", "train.global_batch=3", "train.epochs=1"]
    (alone,) = train_on_ranks(*words, "run.dir=one")
    (shared,) = train_on_ranks(*words, "launcher.devices=3", "data.workers=2", "run.dir=three")
    assert shared["samples"] == alone["samples"] == 2
    assert shared["loss"] == pytest.approx(alone["loss"], rel=1e-5)


def test_the_held_out_split_survives_a_new_seed_model_order_and_more_samples(qwen):
    def sides(*words):
        words = [*words, "data.train=a.jsonl", "data.val_fraction=0.2"]
        return [set(answers(open_data(*words, split=split)[1])) for split in ("train", "val")]

    numbered("a", 400)
    train, val = sides(*qwen)
    assert not train & val and len(train | val) == 400
    assert abs(len(val) - 80) < 3 * (400 * 0.2 * 0.8) ** 0.5
    assert vlmkit("eval", *qwen, "data.train=a.jsonl", "data.val_fraction=0.2", "--json").json()["samples"] == len(val)
    path = numbered("a", 600)
    path.write_text("\n".join(reversed(path.read_text().splitlines())))
    later_train, later_val = sides("recipe=llama4_omni_8b", "scale=tiny", "train.seed=7")
    assert train < later_train and val < later_val


@pytest.mark.parametrize("seed", [None, 3])
def test_a_blend_draws_its_shares_and_repeats_no_sample_early(seed):
    plan = RowPlan(np.full(50, 5), None, seed, epochs=4, draws=(Quota(40, 30), Quota(10, 25)))
    seen = Counter()
    for epoch in range(4):
        seen.update(drawn := epoch_of(plan, epoch))
        assert sum(number < 40 for number in drawn) == 30 and len(drawn) == 55
        assert 0 < sum(number < 40 for number in drawn[:20]) < 20
        for source in (range(40), range(40, 50)):
            assert max(seen[number] for number in source) - min(seen[number] for number in source) <= 1


def metadataset(name, **splits):
    Path(name).write_text(
        yaml.safe_dump({"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": splits})
    )
    return name


def captions(exclude=()):
    image = Path(noise_image("a.png", 40, 40)).read_bytes()
    splits = {split: [{"png": image, "txt": f"{split}{n}".encode()} for n in range(11)] for split in ("train", "val")}
    return energon_dataset(Path("set"), splits, typed_as("CaptioningSample", image="png", caption="txt"), exclude)


def test_blends_in_a_recipe_and_in_a_metadataset_train_alike(qwen):
    numbered("a", 30), captions(exclude=["train.tar/train3"])
    Path("mine.yaml").write_text("defaults: [qwen3_vl_2b]\ndata:\n  blend:\n    a.jsonl: 1\n    set: 3\n")
    blend = {"blend": [{"path": "a.jsonl", "weight": 0.25}, {"path": "./set", "weight": 0.75}]}
    ways = [["recipe=mine.yaml"], [f"data.train={metadataset('meta.yaml', train=blend, val={'path': 'set'})}"]]
    corpora = [open_data(*qwen, *way)[1] for way in ways]
    assert corpora[0].draws == corpora[1].draws == ((30, 10), (10, 30))
    assert "train3" not in answers(corpora[0])
    for way in ways:
        assert answers(open_data(*qwen, *way, split="val")[1]) == [f"val{number}" for number in range(11)]
    runs = [train_on_ranks(*qwen, *way, "train.global_batch=2", f"run.dir=run{n}") for n, way in enumerate(ways)]
    assert [step["loss"] for step in runs[0]] == [step["loss"] for step in runs[1]]
    assert sum(step["samples"] for step in runs[0]) == 40


def test_a_metadataset_can_repeat_sources_nest_and_name_a_media_folder(qwen):
    Path("pictures").mkdir(), noise_image("pictures/p.png", 40, 40), captions()
    write_jsonl(Path("b.jsonl"), [chat("q", "b", images=["p.png"])])
    inner = metadataset("inner.YAML", train={"path": "b.jsonl", "aux": {"media": "filesystem://./pictures"}})
    entries = [{"path": inner, "repetitions": 3}, {"path": "set", "split_part": "val"}]
    _, corpus = open_data(*qwen, f"data.train={metadataset('meta.yaml', train={'blend_epochized': entries})}")
    assert corpus.draws == ((1, 3), (11, 11)) and answers(corpus)[:2] == ["b", "val0"]


@pytest.mark.parametrize(
    ("split", "said"),
    [
        ({"path": "meta.yaml"}, "includes itself"),
        ({"path": "nowhere"}, "there is no file"),
        ({"path": "s3://bucket/set"}, "fetches nothing"),
        ({"path": "a.jsonl", "subset": {"range": [0, 1]}}, "`subset` is not supported"),
        ({"blend": [{"path": "a.jsonl", "weight": "much"}]}, "a number above 0"),
    ],
)
def test_what_a_metadataset_asks_for_is_done_or_refused(qwen, split, said):
    numbered("a", 2)
    with pytest.raises(InputError, match=said):
        open_data(*qwen, f"data.train={metadataset('meta.yaml', train=split)}")


def test_no_code_or_pickle_in_a_dataset_is_run(qwen):
    touches_a_file = b"cbuiltins\nopen\n(Vran\nVw\ntR."
    settings = typed_as("CaptioningSample", image="pkl", caption="txt")
    folder = energon_dataset(Path("set"), {"train": [{"pkl": touches_a_file, "txt": b"a"}]}, settings)
    (problem,) = open_data(*qwen, "data.train=set")[1].problems()
    assert (Path(problem.file).name, problem.line) == ("train.tar", 1) and "cannot be read as JPEG" in problem.reason
    (folder / ".nv-meta/loader.py").write_text("open('ran', 'w')")
    settings = {"sample_type": settings["sample_type"], "sample_loader": "loader.py:load", "part_filter": ["txt"]}
    (folder / ".nv-meta/dataset.yaml").write_text(yaml.safe_dump(settings))
    vlmkit("data", "check", *qwen, "data.train=set").refused("runs no sample_loader", "field_map")
    assert not Path("ran").exists()


@pytest.mark.parametrize("ranks", [8, 64, 512])
def test_with_four_rows_each_the_slowest_rank_is_within_5_percent_of_the_mean(ranks):
    job, mix = _mix()
    by_tokens = mix._replace(guessed=Costs(0 * mix.lengths, mix.lengths))
    assert slowest_over_mean(job, mix, ranks, 4, False) < 1.05 < slowest_over_mean(job, by_tokens, ranks, 4, False)


def test_with_one_row_each_pooled_towers_keep_the_slowest_of_64_ranks_within_10_percent():
    assert slowest_over_mean(*_mix(), 64, 1) < 1.1 < 1.5 < slowest_over_mean(*_mix(), 64, 1, False)


@functools.cache
def _mix():
    job = make_job("recipe=qwen3_vl_2b", "data.max_pixels=null")
    return job, heavy_tailed_mix(job, 8000)


@pytest.mark.parametrize("kind", ["qwen3_vl", "llama4", "mllama", "smolvlm"])
def test_the_index_knows_the_image_tokens_of_each_sample(kind, checkpoint, chats):
    words = (*model_words(checkpoint(kind)), f"data.train={chats}")
    sizes = [[image.features for image in sample.images] for sample in encode_all(*words)[1]]
    assert open_data(*words)[1].image_tokens().tolist() == [[sum(each), sum(n * n for n in each)] for each in sizes]
