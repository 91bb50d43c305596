"""What only Qwen3.5 has: state that must not cross samples, a draft layer, and a switch for reasoning."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoProcessor

from tests.support.commands import make_job, train_on_ranks
from tests.support.data import conversations, decoded, model_words, open_data, supervised_text
from tests.support.exports import export, json_in, tensors_in, their_model
from tests.support.measuring import assert_equal, fine_tune, measured, on_grid
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.base.errors import InputError
from vlmkit.models.family import read_architecture
from vlmkit.specs.costs import SCAN_CHUNK
from vlmkit.verification import oracle
from vlmkit.verification.measure import training_data
from vlmkit.weights.huggingface import PublishedWeights


@pytest.mark.parametrize("kind", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.exhaustive)])
def test_samples_of_several_chunks_in_one_row_equal_each_alone(kind, checkpoint, tmp_path):
    image = noise_image(tmp_path / "a.png", 130, 100)
    samples = [chat("<image>" + "why? " * 30, "so. " * 25, images=[image]), chat("a", "b"), chat("c" * 70, "d" * 60)]
    words = (*fine_tune(checkpoint(kind), write_jsonl(tmp_path / "long.jsonl", samples)), "model.router_loss=0")
    job = make_job(*(words := (*words, "data.seq_length=600", "train.global_batch=1")))

    def reference(grid):
        (batch,) = next(iter(training_data(job).train_dataloader())).micro_batches
        assert batch.sample_count == 3 and sorted(batch.samples.lengths)[-2] > 2 * SCAN_CHUNK
        return oracle.measure_transformers(job)

    assert_equal(measured(*words, steps=1), on_grid(job, reference)[0])


def test_experts_that_transformers_saved_one_by_one_are_the_same_weights(checkpoint, tmp_path):
    their_model(checkpoint("qwen3_5_moe")).save_pretrained(tmp_path, save_original_format=False)
    model = their_model(tmp_path)
    type(model)._from_config(model.config).save_pretrained(tmp_path / "new", state_dict=model.state_dict())
    assert "model.language_model.layers.0.mlp.experts.7.up_proj.weight" in tensors_in(tmp_path / "new")
    table = read_architecture(json_in(tmp_path, "config.json")).weights
    stacked, single = (PublishedWeights(folder, table) for folder in (tmp_path, tmp_path / "new"))
    assert all(torch.equal(stacked.read(key), single.read(key)) for key in table)


@pytest.mark.exhaustive
def test_the_draft_layer_passes_through_two_runs_unchanged_and_its_loss_is_told(checkpoint, chats, tmp_path):
    base, short = shutil.copytree(checkpoint("qwen3_5"), tmp_path / "base"), ("train.steps=1", "train.global_batch=1")
    train_on_ranks(*fine_tune(base, chats), *short, "run.dir=first")
    train_on_ranks(*fine_tune("first", chats), *short, "run.dir=second")
    assert "mtp." in export("second", "out", "--dtype", "bf16", "--skip-logits")
    draft = {name: tensor for name, tensor in tensors_in(base).items() if name.startswith("mtp.")}
    assert draft and all(torch.equal(tensors_in("out")[name], tensor) for name, tensor in draft.items())
    assert json_in("out", "config.json")["text_config"]["mtp_num_hidden_layers"] == 1

    shutil.rmtree(base)
    assert "Left out" in export("second", "bare", "--skip-logits")
    assert tensors_in("bare").keys() == tensors_in("out").keys() - draft.keys()
    assert json_in("bare", "config.json")["text_config"]["mtp_num_hidden_layers"] == 0


@pytest.mark.parametrize("reasons_unless_told", [False, True])
def test_the_answer_is_supervised_and_asked_for_with_and_without_reasoning(reasons_unless_told, checkpoint):
    processor = AutoProcessor.from_pretrained(folder := checkpoint("qwen3_5"))
    if reasons_unless_told:
        processor.chat_template = processor.chat_template.replace("if enable_thinking", "if enable_thinking != false")
    processor.save_pretrained("processor")
    samples = [chat("q", "Plain."), chat("q", "Old.", "r", "<think>Hm.</think>Yes."), chat("q", "Short.")]
    data = write_jsonl(Path("data.jsonl"), samples)
    encoder, corpus = open_data(*model_words(folder), "model.processor=processor", f"data.train={data}")
    plain, reasoned, _ = conversations(corpus)
    assert supervised_text(encoder, encoder.encode_sample(plain)) == "Plain.<|im_end|>"
    assert supervised_text(encoder, encoder.encode_sample(reasoned)) == "Old.<|im_end|>Hm.\n</think>\n\nYes.<|im_end|>"
    for sample in (plain, reasoned):
        end = len(sample.turns) - 1
        written = [*encoder.encode_prompt(sample, end).tokens, *encoder.reference(sample, end)]
        assert decoded(encoder, written) + "<|im_end|>\n" == decoded(encoder, encoder.encode_sample(sample).tokens)
    for thinking, ending in ((True, "assistant\n<think>\n"), (False, "</think>\n\n")):
        assert decoded(encoder, encoder.encode_prompt(plain, 1, thinking).tokens).endswith(ending)
    ((note, count),) = corpus.members[0].index.notes.items()
    assert (f"enable_thinking={not reasons_unless_told}" in note, count) == (True, 1 + reasons_unless_told)


@pytest.mark.parametrize(
    ("word", "phrase"),
    [
        ("parallel.tp=8", "does not divide the 4 key heads in each delta net of .*; use 1, 2 or 4"),
        ("model.overrides.text_config.num_hidden_layers=3", "layer_types.* for each of the 3 layers, or null"),
        ("model.overrides.text_config.linear_num_key_heads=3", "does not divide the 8 value heads"),
    ],
)
def test_what_it_cannot_take_is_refused(word, phrase, checkpoint, chats):
    with pytest.raises(InputError, match=phrase):
        make_job(*fine_tune(checkpoint("qwen3_5"), chats), word)
