"""Render a conversation with the checkpoint's own chat template, and find the tokens to supervise."""

import re
from os.path import commonprefix
from typing import Any

import jinja2
import numpy as np
from tokenizers import Tokenizer

from vlmkit.data.conversation import SampleError, Turn
from vlmkit.errors import InputError

# Unicode noncharacters. One goes inside each special token's spelling in the user's text while the template renders.
_BREAK, _LITERAL = "\ufdd0", "\ufdd1"


class ChatTokenizer:
    """Special tokens come from the template alone, so its headers and end-of-turn tokens mark the turns exactly."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        spellings = sorted(self._special, key=len, reverse=True)
        self._spelling = re.compile(f"({'|'.join(map(re.escape, spellings))})")
        self._plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._plain.encode_special_tokens = True
        self._plain.no_truncation()
        self._plain.no_padding()
        try:
            self._header, self._end_of_turn = self._find_turn_marks()
        except SampleError as error:
            raise InputError(f"{error}; choose another with model.processor") from None

    def tokenize(self, turns: list[Turn]) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids, with one placeholder per image, and which of them are supervised."""
        text = self._render(turns)
        spans = self._answer_spans(text)
        if len(spans) != sum(turn["role"] == "assistant" for turn in turns):
            raise SampleError("the chat template does not render each assistant turn once; merge or remove turns")
        ids: list[int] = []
        supervised: list[np.ndarray] = []
        start = 0
        for piece in filter(None, self._spelling.split(text)):
            # An answer ends with a special token, so one that reaches into a piece covers all the rest of it.
            skipped = next((max(0, first - start) for first, end in spans if first < start + len(piece) <= end), None)
            if piece in self._special:
                piece_ids, ends = [self._special[piece]], np.array([len(piece)])
            else:
                encoding = self._plain.encode(_restored(piece), add_special_tokens=False)
                piece_ids, ends = encoding.ids, np.array([end for _, end in encoding.offsets])
            ids += piece_ids
            supervised.append(np.zeros(len(ends), bool) if skipped is None else ends > skipped)
            start += len(piece)
        return np.array(ids, dtype=np.int64), np.concatenate(supervised)

    def _answer_spans(self, text: str) -> list[tuple[int, int]]:
        answer = re.compile(f"{re.escape(self._header)}(.*?{re.escape(self._end_of_turn)})", re.DOTALL)
        return [match.span(1) for match in answer.finditer(text)]

    def _render(self, turns: list[Turn], generation_prompt: bool = False) -> str:
        messages = [{"role": turn["role"], "content": self._content(turn["parts"])} for turn in turns]
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, add_generation_prompt=generation_prompt
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise SampleError(f"the chat template refuses this conversation: {error}") from None

    def _content(self, parts: list[str | None]) -> str | list[dict[str, str]]:
        content: list[dict[str, str]] = []
        for part in parts:
            if part is None:
                content.append({"type": "image"})
            elif content and "text" in content[-1]:  # Joined, or a spelling could span two parts.
                content[-1]["text"] += part
            else:
                content.append({"type": "text", "text": part})
        for entry in content:
            if "text" in entry:
                text = entry["text"].replace(_BREAK, _BREAK + _LITERAL)
                entry["text"] = self._spelling.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)
        return content if None in parts else "".join(entry["text"] for entry in content)

    def _find_turn_marks(self) -> tuple[str, str]:
        question, answer = Turn(role="user", parts=["QUESTION"]), Turn(role="assistant", parts=["ANSWER"])
        asked = self._render([question])
        before, _, after = self._render([question, answer, question]).removeprefix(asked).partition("ANSWER")
        # A reasoning model's prompt opens a <think> block that earlier turns lack, so take what both have.
        prompt = self._render([question], generation_prompt=True).removeprefix(asked)
        header = commonprefix([before, prompt])  # noqa: RUF071 - these are not paths.
        end_of_turn = self._spelling.search(after)
        if not self._spelling.search(header) or not end_of_turn:
            raise SampleError("the chat template does not open and close assistant turns with special tokens")
        return header, end_of_turn[0]


def _restored(text: str) -> str:
    return re.sub(f"{_BREAK}({_LITERAL}?)", lambda match: _BREAK if match[1] else "", text)
