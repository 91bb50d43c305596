"""Logits, loss and every gradient, with transformers as the oracle."""

import dataclasses
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeMLP

from tests.support.commands import make_job
from tests.support.measuring import KINDS, assert_equal, fine_tune, measured, on_grid
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.base.errors import RunError
from vlmkit.data.encoding.task_encoder import cook_record
from vlmkit.engine.engine import build_chunks
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.verification import oracle
from vlmkit.verification.measure import training_data

LOGIT_TOLERANCE = 1e-4


def conversations(data):
    reader = data.train_corpus.reader()
    return [cook_record(reader[number]) for number in range(len(data.train_corpus.lengths))]


def our_logits(job, model, rows):
    encoder = training_data(job).encoder
    batch = encoder.batch([[encoder.encode_sample(sample) for sample in row] for row in rows])
    return model.eval()(dataclasses.replace(batch, labels=None))


def in_fp64(model):
    """In fp32, the rounding of transformers' own Qwen3.5 takes up the whole tolerance on some CPUs."""
    model.set_experts_implementation("eager")  # The grouped product has no fp64.
    return model.double()


def assert_logits_match(job, reference=None):
    """Each sample alone, and all of them in two packed rows, against transformers on each sample alone."""

    @torch.no_grad()
    def check(grid):
        (model,) = build_chunks(job, grid, starting_weights(job))
        data = training_data(job)
        samples, theirs = conversations(data), in_fp64(reference or oracle.load_oracle(job.config.model.pretrained))
        expected = [oracle.oracle_logits(theirs, data.encoder.processor, sample) for sample in samples]
        for sample, wanted in zip(samples, expected, strict=True):
            torch.testing.assert_close(our_logits(job, model, [[sample]]), wanted, atol=LOGIT_TOLERANCE, rtol=0)
        together = our_logits(job, model, [samples[:4], samples[4:]])
        torch.testing.assert_close(together, torch.cat(expected), atol=LOGIT_TOLERANCE, rtol=0)

    on_grid(job, check)


def edited(source, folder, change):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_logits_of_samples_alone_and_packed(kind, checkpoint, chats):
    assert_logits_match(make_job(*fine_tune(checkpoint(kind), chats)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("content", ["mixed", "one image", "text only"])
def test_loss_and_every_gradient(kind, content, checkpoint, chats, tmp_path):
    one = {
        "one image": chat("<image>What is it?", "Noise.", images=[noise_image(tmp_path / "a.png", 70, 131)]),
        "text only": chat("Say a word.", "Word.", "Another, and a longer one please.", "Sentence."),
    }
    data = write_jsonl(tmp_path / "one.jsonl", [one[content]]) if content in one else chats
    words = (*fine_tune(checkpoint(kind), data), "model.router_loss=0", "train.global_batch=8", "train.micro_batch=2")
    job = make_job(*words)
    (reference,) = on_grid(job, lambda grid: oracle.measure_transformers(job))
    assert_equal(measured(*words, steps=1), reference)


@pytest.mark.parametrize("pack", ["true", "false"])
def test_mllama_with_no_one_and_three_images_of_differing_tile_counts(pack, checkpoint, tmp_path):
    one, two, three, four = (
        noise_image(tmp_path / f"{n}.png", *size) for n, size in enumerate([(40, 50), (50, 100), (160, 50), (100, 110)])
    )
    samples = [
        chat("No image here.", "None."),
        chat("Text first, then <image> this.", "One.", images=[two]),
        chat("<image><image>Both?", "Yes.", "And<image>?", "Too.", images=[four, one, three]),
        chat("<image><image><image>", "All.", images=[one, two, one]),
        chat("Wait.", "Fine.", "<image>", "Seen.", images=[three]),
    ]
    words = (*fine_tune(checkpoint("mllama"), write_jsonl(tmp_path / "mixed.jsonl", samples)), f"data.pack={pack}")
    job = make_job(*words, "train.global_batch=5", "train.micro_batch=5")
    assert_logits_match(job)

    def reference(grid):
        (batch,) = next(iter(training_data(job).train_dataloader())).micro_batches
        assert len(batch.tokens) == (batch.token_count if pack == "true" else -(-batch.token_count // 64) * 64)
        assert len(batch.images.pixels) == len(batch.image_slots) * 4 * 24  # Four tiles of 17 tokens and 7 empty ones.
        return oracle.measure_transformers(job)

    assert_equal(measured(*words, "train.global_batch=5", "train.micro_batch=5", steps=1), on_grid(job, reference)[0])


def test_yarn_scaling(checkpoint, chats, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 256}
    folder = edited(checkpoint("qwen3_vl"), tmp_path / "m", lambda c: c["text_config"]["rope_parameters"].update(yarn))
    assert_logits_match(make_job(*fine_tune(folder, chats)))


def test_scouts_scaling_whose_two_bounds_are_equal(checkpoint, chats, tmp_path):
    scout = {"factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
    folder = edited(checkpoint("llama4"), tmp_path / "m", lambda c: c["text_config"]["rope_parameters"].update(scout))
    assert_logits_match(make_job(*fine_tune(folder, chats)))


def test_configs_in_the_form_that_transformers_4_published(checkpoint, chats, tmp_path):
    def to_older_form(config):
        text = config["text_config"]
        text["rope_scaling"] = text.pop("rope_parameters")
        text |= {"rope_theta": text["rope_scaling"].pop("rope_theta"), "torch_dtype": "bfloat16", "no_rope_layers": []}
        text |= {"for_llm_compressor": False, "_attn_implementation_autoset": True}
        vision = config["vision_config"]
        vision |= {"rope_theta": vision.pop("rope_parameters")["rope_theta"], "vision_feature_layer": -1}

    folder = edited(checkpoint("llama4"), tmp_path / "m", to_older_form)
    assert_logits_match(make_job(*fine_tune(folder, chats)), oracle.load_oracle(checkpoint("llama4")))


def test_shared_expert_is_qwen2_moes(checkpoint, chats, tmp_path):
    change = {"shared_expert_intermediate_size": 64}
    folder = edited(checkpoint("qwen3_vl_moe"), tmp_path / "m", lambda c: c["text_config"].update(change))
    reference, tensors = oracle.load_oracle(checkpoint("qwen3_vl_moe")), load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for layer in reference.model.language_model.layers:
        layer.mlp.shared_expert = Qwen2MoeMLP(transformers.Qwen2MoeConfig(hidden_size=128), intermediate_size=64)
        layer.mlp.shared_expert_gate = torch.nn.Linear(128, 1, bias=False)
        layer.mlp.register_forward_hook(
            lambda mlp, inputs, out: out + mlp.shared_expert_gate(inputs[0]).sigmoid() * mlp.shared_expert(inputs[0])
        )
    tensors |= {name: tensor for name, tensor in reference.state_dict().items() if "shared_expert" in name}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    assert_logits_match(make_job(*fine_tune(folder, chats)), reference)


def test_a_kept_class_token_follows_its_tiles_other_features(checkpoint, chats):
    words = fine_tune(checkpoint("llama4"), chats)
    job = make_job(*words, "model.overrides.vision_config.drop_class_token=false")

    @torch.no_grad()
    def check(grid):
        data, theirs = training_data(job), oracle.load_oracle(checkpoint("llama4"))
        sample = conversations(data)[0]
        (model,) = build_chunks(job, grid, starting_weights(job))
        batch = data.encoder.batch([[data.encoder.encode_sample(sample)]])
        states = []
        theirs.vision_model.layernorm_post.register_forward_hook(lambda module, inputs, out: states.append(out))
        pixels = data.encoder.processor.image_processor(oracle.load_image(sample.images[0]), return_tensors="pt")
        patches = theirs.vision_model(pixels["pixel_values"].float()).last_hidden_state
        class_token = theirs.vision_model.vision_adapter.mlp(states[0][:, -1:].repeat(1, 1, 4))
        expected = theirs.multi_modal_projector(torch.cat([patches, class_token], dim=1)).flatten(0, 1)
        assert len(batch.image_slots) == len(expected)
        torch.testing.assert_close(model.image_features(batch)[:, 0], expected, atol=LOGIT_TOLERANCE, rtol=0)

    on_grid(job, check)


def test_image_tokens_and_features_must_be_as_many(checkpoint, chats):
    job = make_job(*fine_tune(checkpoint("llama4"), chats))

    def check(grid):
        data = training_data(job)
        encoded = data.encoder.encode_sample(conversations(data)[0])
        (model,) = build_chunks(job, grid, starting_weights(job))
        with pytest.raises(RunError, match="20 image tokens but the images give 40 features"):
            model(data.encoder.batch([[dataclasses.replace(encoded, images=encoded.images * 2)]]))

    on_grid(job, check)
