"""Read data as a run does, without a model."""

import io
import json
import tarfile

import yaml
from megatron.energon import BaseWebdatasetFactory

from tests.support.commands import make_job
from vlmkit.data.corpus import open_corpus
from vlmkit.data.encoding.task_encoder import cook_record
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
        with tarfile.open(folder / f"{split}.tar", "w") as tar:
            for number, parts in enumerate(samples):
                for name, content in parts.items():
                    content = content if isinstance(content, bytes) else json.dumps(content).encode()
                    member = tarfile.TarInfo(f"{split}{number}.{name}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    BaseWebdatasetFactory.prepare_dataset(
        folder, [f"{split}.tar" for split in splits], split_parts_patterns=[(s, f"{s}.tar") for s in splits], workers=1
    )
    (folder / ".nv-meta/dataset.yaml").write_text(yaml.safe_dump(settings))
    split_file = folder / ".nv-meta/split.yaml"
    split_file.write_text(yaml.safe_dump(yaml.safe_load(split_file.read_text()) | {"exclude": list(exclude)}))
    return folder


def typed_as(name, **field_map):
    return {"sample_type": {"__module__": "megatron.energon", "__class__": name}, "field_map": field_map}
