"""What is Gemma 4's alone. The tests of all kinds compare it with transformers, and its layouts with one rank."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.data.test_against_processors import pixels_of, processed
from tests.support.commands import make_job, vlmkit
from tests.support.data import conversations, encode_all, model_words, open_data, supervised_text
from tests.support.marks import rarely
from tests.support.measuring import assert_equal, fine_tune, measured
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.base.errors import InputError
from vlmkit.config.keys import merged
from vlmkit.models.family import read_architecture


@pytest.mark.parametrize(("word", "budget"), [("data.max_pixels=null", 70), ("data.max_pixels=40000", 140)])
def test_tokens_pixels_and_positions_are_the_processors(word, budget, checkpoint, tmp_path):
    images = [noise_image(tmp_path / f"{high}.png", high, wide) for high, wide in ((37, 101), (700, 450), (2, 400))]
    sample = chat("<image>a<image>", "b", "<image>", "c", images=images)
    data = write_jsonl(tmp_path / "chats.jsonl", [sample])
    encoder, (ours,) = encode_all(*model_words(checkpoint("gemma4")), f"data.train={data}", word)
    theirs = processed(hf.AutoProcessor.from_pretrained(checkpoint("gemma4")), sample, max_soft_tokens=budget)
    assert ours.tokens.tolist() == theirs["input_ids"][0].tolist()
    assert supervised_text(encoder, ours) == "b<turn|>c<turn|>"
    places = torch.cat([image.coordinates for image in ours.images])
    image = torch.arange(3).repeat_interleave(torch.tensor([len(each.pixels) for each in ours.images]))
    row_major = (places @ torch.tensor([1, 1000]) + image * 1000**2).argsort()
    is_real = (theirs["image_position_ids"] >= 0).all(dim=2)
    assert torch.equal(places[row_major], theirs["image_position_ids"][is_real])
    channels_last = pixels_of(ours)[row_major].unflatten(1, (3, -1)).mT.flatten(1)
    assert torch.equal(channels_last, 2 * (theirs["pixel_values"][is_real] - 0.5))


def test_images_take_a_smaller_budget_to_meet_the_samples(checkpoint, tmp_path):
    image = noise_image(tmp_path / "a.png", 50, 50)
    data = write_jsonl(tmp_path / "chats.jsonl", [chat("<image>" * n, "a", images=[image] * n) for n in (1, 2, 3)])
    limits = ("data.max_pixels=80000", "data.max_image_tokens=290")
    _, samples = encode_all(*model_words(checkpoint("gemma4")), f"data.train={data}", *limits)
    assert [[image.features for image in sample.images] for sample in samples] == [[256], [121] * 2, [64] * 3]


@pytest.mark.parametrize(
    "fields",
    [
        chat("<audio>What is said?", "Hi.") | {"audios": ["a.wav"]},
        chat([{"type": "audio", "audio": "a.wav"}, {"type": "text", "text": "What is said?"}], "Hi."),
    ],
)
def test_a_sample_with_audio_is_refused_by_name(fields, checkpoint):
    data = write_jsonl(Path("chats.jsonl"), [chat("Hello.", "Hi."), fields])
    _, corpus = open_data(*model_words(checkpoint("gemma4_e")), f"data.train={data}")
    (problem,) = corpus.problems()
    assert "chats.jsonl:2" in str(problem) and "audio" in str(problem)


# A call, its results and the answer are one turn, and a call that awaits its result ends by opening that.
ONE_TURN = r"""
{%- for turn in messages -%}
  {%- if turn.role == 'user' -%}{{ '<|turn>user\n' ~ turn.content ~ '<turn|>\n' }}
  {%- elif turn.role == 'tool' -%}{{ '<|channel>' ~ turn.content ~ '<channel|>' }}
  {%- else -%}
    {{- '<|turn>model\n' if loop.previtem.role == 'user' else '' -}}
    {%- if turn.tool_calls -%}{{ 'call:' ~ turn.tool_calls[0].function.name ~ ('<|channel>' if loop.last else '') }}
    {%- else -%}{{ turn.content ~ '<turn|>\n' }}{%- endif -%}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt and messages[-1].role == 'user' -%}{{ '<|turn>model\n' }}{%- endif -%}
"""


def test_tool_results_within_the_models_turn_are_not_supervised(checkpoint):
    processor = hf.AutoProcessor.from_pretrained(checkpoint("gemma4"))
    processor.chat_template = ONE_TURN
    processor.save_pretrained("one_turn")
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    (question, answer), result = chat("Why?", "So.")["messages"], {"role": "tool", "content": "<channel|> found"}
    chats = [
        [question, call, result, result, call, result, answer, question, call],
        [question, call | {"content": "Wait."}, result, answer],
    ]
    data = write_jsonl(Path("chats.jsonl"), [{"messages": messages} for messages in chats])
    encoder, corpus = open_data(*model_words(checkpoint("gemma4")), "model.processor=one_turn", f"data.train={data}")
    (sample,), (problem,) = conversations(corpus), corpus.problems()
    expected = "call:f<|channel>" * 2 + "So.<turn|>call:f<|channel>"
    assert supervised_text(encoder, encoder.encode_sample(sample)) == expected
    assert "chats.jsonl:2" in str(problem) and "own text after its result" in str(problem)


def test_each_result_is_named_after_its_own_call_and_a_thought_keeps_its_marks(checkpoint):
    processor = hf.AutoProcessor.from_pretrained(checkpoint("gemma4"))
    by_id = "(messages[1].tool_calls | selectattr('id', 'eq', turn.tool_call_id) | list)[-1].function.name"
    template = ONE_TURN.replace("'<|channel>' ~ turn", f"'<|channel>' ~ {by_id} ~ turn")
    processor.chat_template = template.replace("[0].function.name", " | join(attribute='function.name')")
    processor.save_pretrained("named")
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fg"]
    question, answer = chat("Why?", "So.")["messages"]
    results = [{"role": "tool", "content": each} for each in "12"]
    messages = [question, {"role": "assistant", "content": "", "tool_calls": calls}, *results, answer]
    data = write_jsonl(Path("chats.jsonl"), [{"messages": messages}, chat("A?", "<think>Hm</think>a")])
    encoder, corpus = open_data(*model_words(checkpoint("gemma4")), "model.processor=named", f"data.train={data}")
    with_calls, reasoned = conversations(corpus)
    shown = encoder.text_of(encoder.encode_sample(with_calls).tokens.tolist(), special_tokens=False)
    assert shown.endswith("<|channel>f1<channel|><|channel>g2<channel|>So.\n")
    assert any("not as a thought" in note for note in encoder.fit(reasoned)[0].notes)


def test_a_model_that_is_asked_with_an_empty_thought_is_trained_with_one(checkpoint):
    processor = hf.AutoProcessor.from_pretrained(checkpoint("gemma4"))
    processor.chat_template += "{%- if add_generation_prompt -%}<|channel>x<channel|>{%- endif -%}"
    processor.save_pretrained("thinks")
    data = write_jsonl(Path("chats.jsonl"), [chat("A?", "a", "B?", "b"), chat("C?", "<|channel>Hm<channel|>c")])
    encoder, corpus = open_data(*model_words(checkpoint("gemma4")), "model.processor=thinks", f"data.train={data}")
    (sample,), (problem,) = conversations(corpus), corpus.problems()
    trained, asked = encoder.encode_sample(sample), encoder.encode_prompt(sample, 3).tokens.tolist()
    assert encoder.text_of(asked).endswith("x<channel|>") and trained.tokens[: len(asked)].tolist() == asked
    assert supervised_text(encoder, trained) == "a<turn|>b<turn|>"
    assert "has a thought channel" in str(problem)


def test_a_plan_counts_the_audio_weights_as_transformers_does(checkpoint):
    folder = checkpoint("gemma4_e")
    facts = json.loads(vlmkit("plan", "recipe=demo", f"model.pretrained={folder}", "--json").out)
    sizes = {name: each.numel() for name, each in hf.AutoModel.from_pretrained(folder).named_parameters()}
    assert facts["parameters"] == sum(sizes.values())
    assert facts["carried_parameters"] == sum(size for name, size in sizes.items() if "audio" in name) > 0


@pytest.mark.parametrize("words", ["parallel.sp=false", rarely("parallel.sp=true")])
def test_adapters_on_the_unsplit_linears_agree_between_tensor_ranks(words, checkpoint, chats):
    """A measurement holds the least and the greatest gradient of all copies."""
    common = (*fine_tune(checkpoint("gemma4_e"), chats), "peft=lora", "peft.targets=[per_layer_*]")
    assert_equal(measured(*common, "parallel.tp=2", words, steps=1), measured(*common, steps=1))
    dropped = measured(*common, "parallel.tp=2", words, "peft.dropout=0.3", steps=1).gradients
    assert len(dropped) == 2 * 13 and all(torch.equal(*ends) for ends in dropped.values())


def test_a_tensor_degree_beyond_the_heads_is_refused_with_those_that_work():
    with pytest.raises(InputError, match=r"parallel\.tp=16 does not divide the 8 heads .* use 1, 2, 4 or 8"):
        make_job("recipe=gemma4_e2b", "parallel.tp=16")


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("gemma4", "per_layer_config", {"1": {"head_dim": 8}}),
        ("gemma4_e", "num_kv_shared_layers", 5),
        ("gemma4_moe", "num_kv_shared_layers", 2),
        ("gemma4_e", "vocab_size_per_layer_input", 100),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(kind, name, value, checkpoint):
    config = json.loads((checkpoint(kind) / "config.json").read_text())
    with pytest.raises(InputError, match=rf"model\.overrides\.text_config\.{name}"):
        read_architecture(merged(config, {"text_config": {name: value}}))
