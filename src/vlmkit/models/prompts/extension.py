"""Make any language model's tokenizer and chat template take the images of a prompt format."""

from collections.abc import Mapping
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.data.conversation import SampleError, Turn
from vlmkit.data.encoding.byte_tokenizer import chat_template
from vlmkit.data.encoding.chat import ChatTokenizer
from vlmkit.models.prompts.formats import PromptFormat

_HEADER_START, _HEADER_END, _END_OF_TURN = "<|header_start|>", "<|header_end|>", "<|eot|>"
_ROW_MULTIPLE = 8  # Of each tensor rank's share of the vocabulary, for fast matrix products.


def extend_tokenizer(tokenizer: Any, prompt: PromptFormat) -> str | None:
    """Return what changed in this transformers tokenizer, in words, or None if it takes those images already."""
    size, tokens, (template, chat) = len(tokenizer), list(prompt.tokens), _usable_template(tokenizer)
    if prompt.token_roles:  # transformers has no public way to name them after loading.
        tokenizer._set_model_specific_special_tokens(dict(prompt.token_roles))
    if chat and set(tokens) <= tokenizer.get_added_vocab().keys() and _writes_images(chat, prompt):
        return None
    if chat:
        tokenizer.chat_template = _images_as_text(prompt.markup, chat.needs_parts) + template
    else:  # Its own end token closes a turn, as frozen embeddings could never learn a new one.
        tokenizer.eos_token = end = tokenizer.eos_token or _END_OF_TURN
        tokens += [_HEADER_START, _HEADER_END, end]
        marks = (tokenizer.bos_token or "", _HEADER_START, f"{_HEADER_END}\n\n", prompt.markup["image"], end)
        tokenizer.chat_template = chat_template(*marks, prompt.markup.get("video", ""))
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # The processor pads batches.
    chat_format = "" if chat else ", and Llama 4's chat format as it has none that marks turns with tokens"
    added = len(tokenizer) - size
    return f"{added} token{'' if added == 1 else 's'} added{chat_format}"


def token_settings(tokenizer: Any, prompt: PromptFormat, rows: int, kv_heads: int) -> tuple[dict[str, int], int]:
    """Return the config's token ids for an extended tokenizer, and the rows of an embedding that had `rows`."""
    ids, ours = tokenizer.get_vocab(), {*prompt.tokens, _HEADER_START, _HEADER_END, _END_OF_TURN}
    if strangers := [token for token, id_ in ids.items() if id_ >= rows and token not in ours]:
        raise InputError(
            f"vocab_size={rows} leaves {len(strangers)} of the tokenizer's tokens without an embedding; "
            "set model.processor to the tokenizer that belongs to these weights"
        )
    if (needed := max(ids.values()) + 1) > rows:  # Any tensor-parallel size divides the KV heads.
        rows = needed + -needed % (_ROW_MULTIPLE * kv_heads)
    return {key: ids[token] for key, token in prompt.token_settings.items() if token in ids}, rows


def _usable_template(tokenizer: Any) -> tuple[str, ChatTokenizer | None]:
    template = tokenizer.chat_template or ""
    template = template.get("default", "") if isinstance(template, dict) else template
    try:
        return template, ChatTokenizer(tokenizer, template) if template else None
    except InputError:
        return template, None


def _writes_images(chat: ChatTokenizer, prompt: PromptFormat) -> bool:
    try:
        return prompt.markup["image"] in chat.render([Turn(role="user", parts=[None, "?"])])
    except SampleError:
        return False


def _images_as_text(markup: Mapping[str, str], needs_parts: bool) -> str:
    """Goes before a template, and hands it each turn as one text."""
    video = f"{markup['video']!r} if part['type'] == 'video' else " if "video" in markup else ""
    content = "[{'type': 'text', 'text': text}]" if needs_parts else "text"
    return (
        "{%- set flat = namespace(messages=[]) -%}"
        "{%- for message in messages -%}"
        "{%- if message['content'] is string or not message['content'] -%}"
        "{%- set flat.messages = flat.messages + [message] -%}"
        "{%- else -%}"
        "{%- set text -%}{%- for part in message['content'] -%}"
        f"{{{{- part['text'] if part['type'] == 'text' else {video}{markup['image']!r} -}}}}"
        "{%- endfor -%}{%- endset -%}"
        f"{{%- set flat.messages = flat.messages + [dict(message, content={content})] -%}}"
        "{%- endif -%}"
        "{%- endfor -%}"
        "{%- set messages = flat.messages %}"
    )
