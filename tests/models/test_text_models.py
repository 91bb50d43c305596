"""A Llama model as Llama 4 Omni's language part, with transformers' own Llama as the oracle."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.commands import make_job, train_on_ranks, vlmkit
from tests.support.measuring import assert_equal, measured, on_grid
from tests.support.text_models import (
    LLAMAS,
    VOCAB,
    byte_level_tokenizer,
    edit_config,
    make_llama,
    sentencepiece_tokenizer,
)
from vlmkit.base.errors import InputError
from vlmkit.config.compose import compose
from vlmkit.data.conversation import Conversation
from vlmkit.data.encoding.task_encoder import cook_record
from vlmkit.engine.engine import build_chunks
from vlmkit.engine.inputs import task_encoder
from vlmkit.engine.starting_weights import BaseWeights, saved_weights, starting_weights
from vlmkit.resolve.settle import resolve
from vlmkit.verification import oracle
from vlmkit.verification.measure import training_data
from vlmkit.weights.huggingface import to_published
from vlmkit.weights.table import EMBEDDING_KEY, OUTPUT_KEY

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = (
    "What is 12 + 30, and what is the capital of France?",
    "It is 42.\n\nThe capital is Paris.",
    "Thanks!",
    "Sure.",
)


def with_language(folder, *more):
    return ("recipe=llama4_omni_8b", "scale=tiny", f"model.language_from={folder}", *more)


def assert_text_logits_match(job, source):
    """On the tokens that transformers makes of a chat with the source's own tokenizer and template."""
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(TEXTS)]
    turns = [{"role": message["role"], "parts": [message["content"]]} for message in messages]

    @torch.no_grad()
    def check(grid):
        ids = hf.AutoTokenizer.from_pretrained(source).apply_chat_template(messages, return_tensors="pt")["input_ids"]
        expected = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(ids).logits[0]
        encoder, (model,) = task_encoder(job), build_chunks(job, grid, starting_weights(job))
        sample = encoder.encode_sample(Conversation.of(turns, [], "chat", 1))
        assert sample.tokens.tolist() == ids[0].tolist()
        logits = model.eval()(dataclasses.replace(encoder.batch([[sample]]), labels=None))
        own, added = logits.tensor_split([expected.shape[1]], dim=1)
        torch.testing.assert_close(own, expected, atol=1e-4, rtol=0)
        assert (added.amax(1) < own.amax(1)).all()

    on_grid(job, check)


@pytest.mark.parametrize("kind", LLAMAS)
def test_text_logits_are_the_llama_models(kind, tmp_path):
    source = make_llama(tmp_path / "llama", **LLAMAS[kind])
    assert_text_logits_match(make_job(*with_language(source)), source)


def test_an_early_checkpoint_with_llamas_defaults_and_rotary_buffers(tmp_path):
    source = make_llama(tmp_path / "llama")
    config = json.loads((source / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in ("rope_parameters", "rms_norm_eps", "head_dim")}
    (source / "config.json").write_text(json.dumps(kept))
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    save_file(tensors | buffer, source / "model.safetensors", {"format": "pt"})
    assert_text_logits_match(make_job(*with_language(source)), source)


def test_smollm2s_text_logits_and_the_shape_that_its_recipe_states():
    words = [
        "recipe=fashion_mnist",
        "peft=none",
        "data.seq_length=256",
        "launcher.accelerator=cpu",
        "model.backend=torch",
    ]
    try:
        job = resolve(compose(words))
    except InputError as error:
        if "the hub does not serve it" not in str(error):
            raise
        pytest.skip("the hub is out of reach")
    assert job.architecture.weights.keys() == (stated := make_job(*words).architecture).weights.keys()
    assert job.architecture.decoder == stated.decoder
    assert_text_logits_match(job, SMOLLM2)


@pytest.mark.parametrize(
    ("tokenizer", "said"),
    [
        (byte_level_tokenizer, "with 6 tokens added\n"),
        (sentencepiece_tokenizer, "with 8 tokens added, and Llama 4's chat format"),
        pytest.param(lambda: byte_level_tokenizer(None), "Llama 4's chat format", marks=pytest.mark.exhaustive),
    ],
)
def test_transformers_computes_the_same_from_the_runs_config_weights_and_processor(tokenizer, said, chats, tmp_path):
    source = make_llama(tmp_path / "llama", tokenizer(), **LLAMAS["llama3"] | LLAMAS["tied"])
    words = with_language(source, f"data.train={chats}", "train.steps=1", "run.dir=run", "optim.lr=1e-2")
    outcome = vlmkit("train", *words)
    assert (outcome.status, outcome.err) == (0, "") and said in outcome.out
    job, folder = make_job(*words), Path("run/processor")
    stored = saved_weights(job, job.run.checkpoint(1))
    tensors = {
        name: tensor.contiguous().clone()
        for key, weight in job.weights.items()
        for name, tensor in zip(weight.published, to_published(weight, stored.read(key)), strict=True)
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(job.config.model.architecture))

    @torch.no_grad()
    def check(grid):
        theirs, processor = oracle.load_oracle(folder), hf.AutoProcessor.from_pretrained(folder)
        (model,), data = build_chunks(job, grid, stored.load_into), training_data(job)
        reader = data.train_corpus.reader()
        for sample in (cook_record(reader[number]) for number in range(len(data.train_corpus.lengths))):
            batch = dataclasses.replace(data.encoder.batch([[data.encoder.encode_sample(sample)]]), labels=None)
            expected = oracle.oracle_logits(theirs, processor, sample)
            torch.testing.assert_close(model.eval()(batch), expected, atol=1e-4, rtol=0)

    on_grid(job, check)


def test_tensor_ranks_divide_an_odd_vocabulary_and_agree_with_one_rank(chats, tmp_path):
    source = make_llama(tmp_path / "llama", byte_level_tokenizer(length=319), vocab_size=319, **LLAMAS["tied"])
    words = with_language(source, f"data.train={chats}", "train.global_batch=2")
    assert_equal(measured(*words, "parallel.tp=2", steps=1), measured(*words, steps=1))


def test_rows_are_added_only_where_missing_and_depend_on_the_weights_alone(tmp_path):
    spare = make_job(*with_language(make_llama(tmp_path / "spare", byte_level_tokenizer(length=VOCAB - 6))))
    assert (spare.architecture.decoder.vocab, spare.architecture.image_token_id) == (VOCAB, VOCAB - 1)
    source = make_llama(tmp_path / "full")
    jobs = [make_job(*with_language(source, f"train.seed={seed}")) for seed in (1, 2)]
    for key in (EMBEDDING_KEY, OUTPUT_KEY):
        first, second = (BaseWeights(job).homes[key].read(key) for job in jobs)
        assert torch.equal(first, second) and len(first.unique(dim=0)) == len(first) == 336  # 8 rows x 2 KV heads x 21.


def test_a_base_model_takes_the_tokenizer_that_model_processor_names(chats, tmp_path):
    source = make_llama(tmp_path / "llama", byte_level_tokenizer(None))
    byte_level_tokenizer().save_pretrained(tmp_path / "instruct")
    train_on_ranks(
        *with_language(source, "model.processor=instruct", f"data.train={chats}", "train.steps=1", "run.dir=run")
    )
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}
    text = hf.AutoProcessor.from_pretrained("run/processor").apply_chat_template([message], add_generation_prompt=True)
    assert text == "<|im_start|>user\n<|image|>Hi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"attention_bias": True}, "config.json: attention_bias=True is not implemented"),
        ({"sliding_window": 16}, "config.json: sliding_window=16 is not implemented"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type=dynamic is not implemented"),
        ({"vocab_size": 300}, "leaves 20 of the tokenizer's tokens without an embedding"),
        ({"model_type": "gpt2"}, "model_type is gpt2; a language part must be llama, qwen3"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(settings, phrase, tmp_path):
    with pytest.raises(InputError) as error:
        make_job(*with_language(edit_config(make_llama(tmp_path / "llama"), **settings)))
    assert phrase in str(error.value)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    (make_llama(tmp_path / "llama") / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"has no tokenizer; name one with model\.processor"):
        make_job(*with_language(tmp_path / "llama"))


def test_planning_with_a_llama_part_leaves_megatron_for_the_rank_to_import(tmp_path):
    """A rank chooses its backend first, and Megatron's warnings belong in its log."""
    words = with_language(make_llama(tmp_path / "llama"))
    script = f"import sys, vlmkit; vlmkit.compose(*{words}), vlmkit.Loss; print('megatron.core' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")
