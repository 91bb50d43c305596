"""What is supervised, under templates that trim, rewrite earlier turns and render tools."""

import json
import random
import shutil
from pathlib import Path

import pytest
from transformers import AutoProcessor

from tests.support.data import conversations, decoded, encode_all, model_words, open_data, supervised_text
from tests.support.samples import chat, noise_image, write_jsonl

# Trims each text, keeps only the last answer's reasoning, wraps tool results, and skips a late system turn.
REWRITING = r"""
{%- if tools -%}{{ '<|im_start|>system\n' ~ tools | tojson ~ '<|im_end|>\n' }}{%- endif -%}
{%- for turn in messages if turn.role != 'system' or turn is sameas messages[0] -%}
  {%- set text = turn.content | trim -%}
  {%- if turn.role == 'assistant' and not loop.last -%}{%- set text = text.split('</think>')[-1] | trim -%}{%- endif -%}
  {%- if turn.role == 'tool' -%}
    {{ '<|im_start|>user\n<tool_response>' ~ text | tojson ~ '</tool_response><|im_end|>\n' }}
  {%- elif turn.tool_calls -%}
    {{ '<|im_start|>assistant\n' ~ text -}}
    {{ turn.tool_calls | map(attribute='function') | list | tojson ~ '<|endoftext|>' }}
  {%- else -%}{{ '<|im_start|>' ~ turn.role ~ '\n' ~ text ~ '<|im_end|>\n' }}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\n<think>\n' }}{%- endif -%}
"""
TOOL = {"name": "weather", "description": "Au café <|im_end|>", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
ENDS = {"qwen3_vl": "<|im_end|>", "llama4": "<|eot|>", "mllama": "<|eot_id|>", "smolvlm": "<end_of_utterance>"}


@pytest.fixture
def rewriting(qwen, checkpoint):
    processor = AutoProcessor.from_pretrained(checkpoint("qwen3_vl"))
    processor.chat_template = REWRITING
    processor.save_pretrained("rewriting")
    return [*qwen, "model.processor=rewriting"]


def training_on(*samples):
    return f"data.train={write_jsonl(Path('data.jsonl'), samples)}"


@pytest.mark.parametrize("kind", ENDS)
def test_random_conversations_supervise_their_answers_and_nothing_else(checkpoint, kind):
    """Texts are made of the template's own tokens and role names, which must stay text."""
    folder, rng, image = checkpoint(kind), random.Random(0), noise_image("a.png", 40, 40)
    special = AutoProcessor.from_pretrained(folder).tokenizer.added_tokens_decoder
    special = {
        id_: token.content
        for id_, token in special.items()
        if not any(w in token.content for w in ("box", "quad", "ref", "<image>"))
    }
    pieces = [
        *special.values(),
        "assistant\n",
        "user",
        "\nAssistant:",
        " the",
        "é猫",
        "\n\n",
        "<|",
        "im_end|>",
        "eot|>",
        "\ufdd0",
        "\ufdd1",
    ]

    def sample(texts, switches, marks):
        messages = [{"role": "system", "content": texts[0]}]
        for turn, (switch, count) in enumerate(zip(switches, marks, strict=True)):
            question = [{"type": "text", "text": piece} for piece in ("<image>" * count, *texts[2 * turn + 1])]
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": texts[2 * turn + 2], "loss": switch})
        return {"messages": messages, "images": [image] * sum(marks)}

    cases = []
    for _ in range(60):
        switches = [rng.random() < 0.6 for _ in range(rng.randint(0, 3))]
        switches.insert(rng.randint(0, len(switches)), True)
        texts = ["x" + "".join(rng.choices(pieces, k=rng.randint(0, 4))) for _ in range(2 * len(switches) + 1)]
        cases.append((texts, switches, [rng.randint(0, 1) for _ in switches]))
    harmless = [(["x"] * len(texts), switches, marks) for texts, switches, marks in cases]
    data = training_on(*(sample(*case) for case in cases + harmless))
    encoder, encoded = encode_all(*model_words(folder), "data.seq_length=2048", data)

    for (texts, switches, _), own, plain in zip(cases, encoded, encoded[len(cases) :], strict=False):
        gap = " " if kind == "smolvlm" else ""  # Its generation prompt ends at the colon.
        answers = [gap + answer + ENDS[kind] for answer, switch in zip(texts[2::2], switches, strict=True) if switch]
        assert supervised_text(encoder, own) == "".join(answers)
        assert [id_ for id_ in own.tokens if id_ in special] == [id_ for id_ in plain.tokens if id_ in special]
        assert all(text.strip() in decoded(encoder, own.tokens) for text in texts)


def test_the_end_of_turn_is_supervised_when_it_is_also_the_pad_token(qwen, checkpoint):
    folder = shutil.copytree(checkpoint("qwen3_vl"), "shared_id", ignore=shutil.ignore_patterns("*.safetensors"))
    processor = AutoProcessor.from_pretrained(folder)
    processor.tokenizer.pad_token = processor.tokenizer.eos_token
    processor.save_pretrained(folder)
    encoder, (sample,) = encode_all(*qwen, f"model.processor={folder}", training_on(chat("q", "a")))
    assert encoder.batch([[sample]]).labels.tolist()[1:] == [encoder.processor.tokenizer.pad_token_id]


def test_labels_follow_a_template_that_trims_and_drops_earlier_reasoning(rewriting):
    sample = chat(" q ", "<think>early</think> one ", "r", " two\n")
    sample["messages"][3]["reasoning_content"] = "late"
    encoder, corpus = open_data(*rewriting, training_on(sample, chat("q", " trimmed only ")))
    first, second = (supervised_text(encoder, encoder.encode_sample(each)) for each in conversations(corpus))
    assert first == "one<|im_end|>late\n</think>\n\n two<|im_end|>"  # The generation prompt supplies <think>.
    assert second == "trimmed only<|im_end|>"
    assert [count for note, count in corpus.members[0].index.notes.items() if "earlier reasoning" in note] == [1]


def test_tool_calls_are_supervised_and_results_are_not_in_either_spelling(rewriting):
    call = {"id": "1", "type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    openai = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": '{"rain": true}'},
        {"role": "assistant", "content": "Yes."},
    ]
    turns = [("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", {"rain": True}), ("gpt", "Yes.")]
    sharegpt = {"conversations": [{"from": role, "value": text} for role, text in turns], "system": "Be brief."}
    tools = [{"type": "function", "function": TOOL}]
    data = training_on({"messages": openai, "tools": tools}, sharegpt | {"tools": json.dumps([TOOL])})
    encoder, (first, second) = encode_all(*rewriting, data)

    openai[2] = {"role": "assistant", "content": "", "tool_calls": [{"function": CALL}]}
    tokenizer = encoder.processor.tokenizer
    openai[3]["content"] = {"rain": True}  # As an object, which the template encodes once.
    takes_objects = REWRITING.replace("~ text | tojson", "~ turn.content | tojson")
    assert decoded(encoder, first.tokens) == tokenizer.apply_chat_template(
        openai, tools, chat_template=takes_objects, tokenize=False
    )
    assert (first.tokens == tokenizer.eos_token_id).sum() == 5  # Not the one in the tool's description.
    assert supervised_text(encoder, first) == json.dumps([CALL], ensure_ascii=False) + "<|endoftext|>Yes.<|im_end|>"
    assert (first.tokens.tolist(), first.labels.tolist()) == (second.tokens.tolist(), second.labels.tolist())


@pytest.mark.parametrize(
    ("result", "written"), [("[4.50, null]", "[4.50, null]"), ('It is "dry"', r'"It is \"dry\""'), ("{cut", '"{cut"')]
)
def test_a_template_that_encodes_results_does_so_only_to_plain_text(rewriting, result, written):
    sample = chat("q", "", result, "done") | {"tools": [TOOL]}
    sample["messages"][1]["tool_calls"], sample["messages"][2]["role"] = [CALL], "tool"
    encoder, (encoded,) = encode_all(*rewriting, training_on(sample))
    assert f"<tool_response>{written}</tool_response>" in decoded(encoder, encoded.tokens)


def test_a_thinking_model_says_how_many_answers_teach_it_not_to_reason(qwen, rewriting):
    answers = ["Plain.", "<think>\n\n</think>\n\nEmpty.", "<think>Hm.</think>Yes.", "Hm.</think>Yes."]
    data = training_on(*(chat("q", answer) for answer in answers))

    def counts(words):
        notes = open_data(*words, data)[1].members[0].index.notes
        return [count for note, count in notes.items() if "no reasoning" in note]

    assert (counts(rewriting), counts(qwen)) == ([2], [])


@pytest.mark.parametrize("recipe", ["qwen3_vl_2b", "llama4_omni_8b"])
def test_a_rehearsal_takes_tools_too(recipe):
    sample = chat("q", "", "r", "done") | {"tools": [TOOL]}
    sample["messages"][1]["tool_calls"], sample["messages"][2]["role"] = [CALL], "tool"
    encoder, (encoded,) = encode_all(f"recipe={recipe}", "scale=tiny", training_on(sample))
    assert "Au café" in decoded(encoder, encoded.tokens)
    assert supervised_text(encoder, encoded).startswith(f"<tool_call>{json.dumps(CALL, ensure_ascii=False)}")


def test_a_turn_that_the_template_leaves_out_is_a_problem(rewriting):
    sample = chat("q", "a", "late", "b")
    sample["messages"][2]["role"] = "system"
    (problem,) = open_data(*rewriting, training_on(sample))[1].problems()
    assert "does not render this system turn" in problem.reason


def test_boxes_in_pixels_become_thousandths_of_their_own_image(qwen):
    wide, tall = noise_image("wide.png", 100, 400), noise_image("tall.png", 250, 50)
    objects = {"ref": ["cat"], "bbox": [[40, 25, 400, 50.5], [10, 50]], "image_id": [0, 1]}
    marked = chat("<image><image>Find <ref-object>", "<bbox> and <bbox>", images=[wide, tall]) | {"objects": objects}
    typed = chat("q", '[{"bbox_2d": [40, 25, 400, 50], "label": "[1, 2]"}]', images=[wide])
    data = training_on(marked, typed)
    encoder, encoded = encode_all(*qwen, data, "data.pixel_boxes=true", "data.max_image_tokens=16")
    assert supervised_text(encoder, encoded[0]) == "[100, 250, 1000, 505] and [200, 200]<|im_end|>"
    assert "Find cat" in decoded(encoder, encoded[0].tokens)
    assert supervised_text(encoder, encoded[1]) == '[{"bbox_2d": [100, 250, 1000, 500], "label": "[1, 2]"}]<|im_end|>'
    assert "[40, 25, 400, 50]" in supervised_text(encoder, encode_all(*qwen, data)[1][1])
