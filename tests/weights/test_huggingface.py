"""Importing Hugging Face folders."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.commands import make_job, vlmkit
from tests.support.measuring import DENSE, KINDS, fine_tune, on_grid
from vlmkit.engine.engine import build_chunks
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.models.family import read_architecture
from vlmkit.verification.measure import gather_published
from vlmkit.verification.oracle import load_oracle
from vlmkit.weights.placement import placed_parameters


def loaded(*words):
    job = make_job(*words)

    def load(grid):
        parameters = placed_parameters(build_chunks(job, grid, starting_weights(job)))
        return gather_published(parameters, job.architecture.weights)

    return on_grid(job, load)[0]


def assert_holds(ours, folder):
    carried = read_architecture(json.loads((folder / "config.json").read_text())).carried
    theirs = {name: each for name, each in load_file(folder / "model.safetensors").items() if name not in carried}
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], tensor.expand(2, *tensor.shape)) for name, tensor in theirs.items())


def with_tensors(source, folder, change):
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_every_tensor_arrives_bit_for_bit_in_a_sharded_model(kind, checkpoint, chats):
    experts = ["parallel.ep=2", "parallel.etp=2"] if kind not in DENSE else ["parallel.pp=2"]
    assert_holds(loaded(*fine_tune(checkpoint(kind), chats), "parallel.tp=2", *experts), checkpoint(kind))


def test_many_files_and_experts_as_transformers_5_saves_them(checkpoint, chats, tmp_path):
    source, folder = checkpoint("qwen3_vl_moe"), tmp_path / "m"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    load_oracle(source).save_pretrained(folder, max_shard_size="1MB", save_original_format=False)
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_holds(loaded(*fine_tune(folder, chats)), source)


NORM = "model.language_model.norm.weight"


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        (lambda tensors: tensors.pop(NORM), ["lacks", NORM]),
        (lambda tensors: tensors.update(extra=torch.zeros(1)), ["no place for", "extra"]),
        (lambda tensors: tensors.update({NORM: torch.zeros(3)}), [NORM, "[3]", "[128]"]),
        (lambda tensors: tensors.update({NORM: torch.zeros(128, dtype=torch.int8)}), [NORM, "quantized"]),
        (lambda tensors: tensors.update({"lm_head.weight": torch.zeros(512, 128)}), ["ties lm_head.weight", "differ"]),
    ],
)
def test_a_tensor_that_does_not_belong_is_an_error(change, phrases, checkpoint, chats, tmp_path):
    folder = with_tensors(checkpoint("qwen3_vl_tied"), tmp_path / "m", change)
    vlmkit("train", *fine_tune(folder, chats)).refused(*phrases)


def test_a_cut_file_and_a_pickle_are_refused(checkpoint, chats, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "m")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    vlmkit("train", *fine_tune(folder, chats)).refused(weights, "download it again")
    weights.rename(folder / "pytorch_model.bin")
    vlmkit("train", *fine_tune(folder, chats)).refused("loads no pickles")


def test_a_hub_id_comes_through_the_hubs_cache(checkpoint, chats, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--someone--small", "0" * 40
    shutil.copytree(checkpoint("qwen3_vl"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    losses = [
        vlmkit("eval", "recipe=demo", f"model.pretrained={source}", f"data.val={chats}", "--json").json()["loss"]
        for source in ("someone/small", checkpoint("qwen3_vl"))
    ]
    assert losses[0] == losses[1]
    vlmkit("train", "recipe=demo", "model.pretrained=someone/other").refused("someone/other", "model.pretrained=null")


@pytest.mark.parametrize(
    ("kind", "section", "setting"),
    [
        ("qwen3_vl", "text_config", {"attention_bias": True}),
        ("qwen3_vl", "text_config", {"sliding_window": 128}),
        ("qwen3_vl", "text_config", {"rope_parameters": {"rope_type": "dynamic", "mrope_section": [8, 4, 4]}}),
        ("qwen3_vl_moe", "text_config", {"is_causal": False}),
        ("qwen3_vl", "vision_config", {"hidden_act": "relu"}),
        ("llama4", "text_config", {"num_experts_per_tok": 2}),
        ("llama4", None, {"auto_map": {"AutoModel": "modeling_mine.Mine"}}),
    ],
)
def test_a_setting_that_is_not_implemented_is_an_error(kind, section, setting, checkpoint, tmp_path):
    config = json.loads((checkpoint(kind) / "config.json").read_text())
    config.get(section, config).update(setting)
    (tmp_path / "config.json").write_text(json.dumps(config))
    outcome = vlmkit("train", "recipe=demo", f"model.pretrained={tmp_path}")
    outcome.refused(tmp_path / "config.json", *setting, "not implemented", "model.overrides")
