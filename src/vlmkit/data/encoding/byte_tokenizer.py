"""The tokenizer and chat template for a model that brings none."""

from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def byte_tokenizer(special_tokens: Sequence[str], **roles: str) -> Any:
    """One token per byte, then the special tokens. `roles` names some of those, such as `eos_token`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: id_ for id_, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special_tokens))
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **roles)


def chat_template(start: str, before_role: str, after_role: str, image: str, end_of_turn: str, video: str = "") -> str:
    """Tools are listed in a system turn of their own, and calls follow their turn's text."""
    return (
        f"{{{{- {start!r} -}}}}"
        "{%- if tools -%}"
        f"{{{{- {before_role + 'system' + after_role!r} + '<tools>' + tools | tojson + '</tools>' -}}}}"
        f"{{{{- {end_of_turn!r} -}}}}"
        "{%- endif -%}"
        "{%- for message in messages -%}"
        f"{{{{- {before_role!r} + message['role'] + {after_role!r} -}}}}"
        "{%- if message['content'] is string -%}{{- message['content'] -}}{%- else -%}"
        "{%- for part in message['content'] -%}"
        f"{{{{- part['text'] if part['type'] == 'text' else {video!r} if part['type'] == 'video' else {image!r} -}}}}"
        "{%- endfor -%}{%- endif -%}"
        "{%- if 'tool_calls' in message -%}{%- for call in message['tool_calls'] -%}"
        "{{- '<tool_call>' + call['function'] | tojson + '</tool_call>' -}}"
        "{%- endfor -%}{%- endif -%}"
        f"{{{{- {end_of_turn!r} -}}}}"
        "{%- endfor -%}"
        f"{{%- if add_generation_prompt -%}}{{{{- {before_role + 'assistant' + after_role!r} -}}}}{{%- endif -%}}"
    )
