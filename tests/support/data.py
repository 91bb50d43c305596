"""Read data as a run does, without a model."""

import contextlib
from pathlib import Path

import torch
import yaml
from megatron.energon import BaseWebdatasetFactory

from tests.support.commands import make_job
from tests.support.containers import write_tar
from vlmkit.config.objectives import Wanted
from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import Problem, SampleError
from vlmkit.data.corpus import open_corpus, split_sources
from vlmkit.data.encoding.task_encoder import cook_record
from vlmkit.data.media.images import open_media
from vlmkit.data.readers.formats import parse
from vlmkit.engine.inputs import task_encoder


def model_words(folder):
    sizes = ["data.seq_length=512", "data.min_pixels=null", "data.max_pixels=null"]
    return ["recipe=qwen3_vl_2b", f"model.pretrained={folder}", "parallel=single", *sizes]


def open_data(*words, split="train"):
    """Return the task encoder and the split's corpus."""
    encoder = task_encoder(make_job(*words))
    return encoder, open_corpus(split, encoder, print)


def conversations(corpus):
    reader = corpus.reader()
    return [cook_record(reader[number]) for number in range(len(corpus.lengths))]


def encode_all(*words):
    """Return the task encoder and every sample, of data that has no problem."""
    encoder, corpus = open_data(*words)
    assert not list(corpus.problems())
    samples = [encoder.encode_sample(sample) for sample in conversations(corpus)]
    assert [len(sample.tokens) for sample in samples] == corpus.lengths.tolist()
    return encoder, samples


def decoded(encoder, ids):
    return encoder.processor.tokenizer.backend_tokenizer.decode(list(ids), skip_special_tokens=False)


def supervised_text(encoder, sample):
    places = (sample.labels >= 0).nonzero()[0]
    assert (sample.labels[places] == sample.tokens[places + 1]).all()
    return decoded(encoder, sample.labels[places])


def energon_dataset(folder, splits, settings, exclude=()):
    """What `energon prepare` leaves. Each sample is its parts by name; those that are not bytes become JSON."""
    folder.mkdir()
    for split, samples in splits.items():
        files = [(f"{split}{number}.{name}", parts[name]) for number, parts in enumerate(samples) for name in parts]
        write_tar(folder / f"{split}.tar", files)
    BaseWebdatasetFactory.prepare_dataset(
        folder, [f"{split}.tar" for split in splits], split_parts_patterns=[(s, f"{s}.tar") for s in splits], workers=1
    )
    (folder / ".nv-meta/dataset.yaml").write_text(yaml.safe_dump(settings))
    split_file = folder / ".nv-meta/split.yaml"
    split_file.write_text(yaml.safe_dump(yaml.safe_load(split_file.read_text()) | {"exclude": list(exclude)}))
    return folder


def typed_as(name, **field_map):
    return {"sample_type": {"__module__": "megatron.energon", "__class__": name}, "field_map": field_map}


def read_samples(path, needs_answer=True, kind="chats", **keys):
    wanted = Wanted(kind, needs_answer)
    """What each record of a path gives, with no model: its parsed sample, or why it is bad."""
    data, results = DataConfig(train=str(Path(path).absolute()), **keys), []
    for source in split_sources(data, "train"):
        for record in source.records():
            try:
                is_bad = isinstance(record, Problem)
                results.append(record if is_bad else parse(record, source.root_for(record.file), data, wanted))
            except SampleError as error:
                results.append(record.problem(error))
    return results


def texts(parsed):
    """A sample's turns, with [image] and [video] where its media go."""
    assert not isinstance(parsed, Problem), parsed
    names = {None: "[image]", "video": "[video]", "box": "[box]"}
    return [
        "".join(part if isinstance(part, str) else names[part and part["type"]] for part in turn["parts"])
        for turn in parsed.sample.turns
    ]


def contents(parsed):
    """The bytes of a sample's media."""
    assert not isinstance(parsed, Problem), parsed
    streams = [open_media(media, "image") for media in parsed.sample.media()]
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(stream).read() for stream in streams]


def assert_same_encoding(ours, clean):
    assert len(ours) == len(clean) > 0
    for one, other in zip(ours, clean, strict=True):
        assert (one.tokens.tolist(), one.labels.tolist()) == (other.tokens.tolist(), other.labels.tolist())
        assert all(torch.equal(a.pixels, b.pixels) for a, b in zip(one.images, other.images, strict=True))
