"""Render a conversation with the checkpoint's own chat template, and find the tokens to supervise."""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from vlmkit.base.errors import InputError
from vlmkit.base.text import THOUGHT_MARKS
from vlmkit.data.conversation import SampleError, Turn, TurnPart, is_supervised

# Unicode noncharacters. One goes inside each special token's spelling in the user's text while the template renders.
_BREAK, _LITERAL = "\ufdd0", "\ufdd1"
# Special tokens that are meant to be typed, and that mark neither a turn nor an image.
_TYPEABLE = re.compile(r"</?(think|tool_call|tool_response)>|<\|(box|quad|object_ref)_(start|end)\|>")
_THINK = re.compile("</?think>")
_REASONING = re.compile(r"(?s)\s*(<think>)?+\s*+(?!</think>).+</think>")
_RESULT = _BREAK * 2  # Stands in for a tool's JSON. No guarded text holds it.
_OTHER_TEMPLATE = "write it into the text, or choose a template that does with model.processor"
# Llama 3.2's template writes today's date unless it is given one, so a resumed run would see other tokens.
_DATE = "26 Jul 2024"
_SHORT = 24  # Characters. Pieces as short as a role's name recur in every sample.

# Turns to try a template with.
_QUESTION, _ANSWER = Turn(role="user", parts=["QUESTION"]), Turn(role="assistant", parts=["ANSWER"])
_CALL = Turn(role="assistant", parts=[], calls=[{"name": "tool", "arguments": {}}])

Tools = Sequence[dict[str, Any]]


class ChatTokenizer:
    """Special tokens come from the template alone, so its headers and end-of-turn tokens mark the turns exactly."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._template, self._variables = template, {**tokenizer.special_tokens_map, "date_string": _DATE}
        self._special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        marks = [mark for pair in THOUGHT_MARKS for mark in pair]
        self.hidden_ids = {id_ for spelling, id_ in self._special.items() if spelling not in marks}  # From a reader.
        # The token that ends a thought, if the model keeps those apart from the text of its answers.
        self._channel_end = next((end for _, end in THOUGHT_MARKS[1:] if end in self._special), None)
        spellings = sorted(self._special, key=len, reverse=True)
        self._spelling = re.compile(f"({'|'.join(map(re.escape, spellings))})")
        self._plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._plain.encode_special_tokens = True
        self._plain.no_truncation()
        self._plain.no_padding()
        if getattr(self._plain.pre_tokenizer, "prepend_scheme", None) == "first":  # No piece is the text's first.
            self._plain.pre_tokenizer.prepend_scheme = "never"
        self._encode_short = functools.lru_cache(1024)(self._encode)
        self.needs_parts = self._quotes_results = False  # While the template is being tried for them.
        self._empty_thought = ""
        self.needs_parts = "QUESTION" not in self._tried([_QUESTION])
        self._quotes_results = '"RESULT"' in self._tried([_QUESTION, _CALL, Turn(role="tool", parts=["RESULT"])])
        try:
            self._find_turn_marks()
        except SampleError as error:
            raise InputError(f"{error}; choose another with model.processor") from None

    def render(
        self, turns: list[Turn], tools: Tools = (), generation_prompt: bool = False, thinking: bool | None = None
    ) -> str:
        """`thinking` sets the switch that some templates have for their generation prompt."""
        messages, results = [self._message(turn) for turn in turns], []
        if "tool_call_id" in self._template:
            _number_calls(messages)
        for message in messages:  # Llama's templates encode every result as JSON, even one that already is.
            if self._quotes_results and message["role"] == "tool" and _is_json(message["content"]):
                results.append(message["content"])
                message["content"] = _RESULT
        try:
            (text,), _ = render_jinja_template(
                [messages],
                tools=self._guarded(list(tools)) or None,
                chat_template=self._template,
                add_generation_prompt=generation_prompt,
                **self._variables | ({} if thinking is None else {"enable_thinking": thinking}),
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise SampleError(f"the chat template refuses this conversation: {error}") from None
        for result in results:
            text = text.replace(f'"{_RESULT}"', result, 1)
        if self._empty_thought and turns and turns[-1]["role"] == "assistant" and not generation_prompt:
            earlier, header, answer = text.rpartition(self._header)
            return earlier + header + self._empty_thought + answer if header else text
        return text

    def tokenize(self, text: str, turns: list[Turn]) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids of rendered turns, with one placeholder per image, and which of them are supervised."""
        answers = (span for turn, span in self._answers(text, turns) if is_supervised(turn))
        spans = [(self._after_prompt(text, start), end) for start, end in answers]
        ids: list[int] = []
        supervised: list[bool] = []
        end = 0
        for piece in filter(None, self._spelling.split(text)):
            start, end = end, end + len(piece)
            if spans and spans[0][1] <= start:
                del spans[0]
            # An answer ends with a special token, so one that reaches into a piece covers all the rest of it.
            skipped = spans[0][0] - start if spans else len(piece)
            if piece in self._special or not 0 < skipped < len(piece):
                piece_ids = self._ids(piece)
                supervised += [skipped <= 0] * len(piece_ids)
            else:
                encoding = self._plain.encode(_restored(piece), add_special_tokens=False)
                piece_ids = encoding.ids
                supervised += [token_end > skipped for _, token_end in encoding.offsets]
            ids += piece_ids
        return np.array(ids, dtype=np.int64), np.array(supervised, dtype=bool)

    def ids(self, text: str) -> list[int]:
        """The ids that `tokenize` returns, in a fraction of its time."""
        return [id_ for piece in self._spelling.split(text) if piece for id_ in self._ids(piece)]

    def count(self, text: str) -> int:
        return sum(len(self._ids(piece)) for piece in self._spelling.split(text) if piece)

    def last_answer(self, turns: list[Turn], tools: Tools) -> list[int]:
        """Return the last turn as a model would write it after the others, without the token that closes it."""
        text = self.render(turns, tools)
        start, end = self._answers(text, turns)[-1][1]
        return self.ids(text[self._after_prompt(text, start) : end])[:-1]

    @property
    def reasons(self) -> bool:
        """Whether the template has a model reason first."""
        return all(begun.strip().endswith("<think>") for begun in self._begun.values())

    def teaches_no_reasoning(self, turns: list[Turn]) -> bool:
        """Whether the template has a model reason first, and the last answer does not."""
        return self.reasons and is_supervised(turns[-1]) and not _REASONING.match(_text_of(turns[-1]))

    def teaches_reasoning_as_text(self, turns: list[Turn]) -> bool:
        answers = map(_text_of, filter(is_supervised, turns))
        return bool(self._channel_end) and any(map(_REASONING.match, answers))

    @property
    def has_switch(self) -> bool:
        return "enable_thinking" in self._template

    def thinking(self, text: str, turns: list[Turn]) -> bool | None:
        """Return the switch under which a model writes the last of these rendered answers. None is the default."""
        answers = self._answers(text, turns) if len(self._begun) > 1 else None
        return self._switch(text, answers[-1][1][0]) if answers else None

    def closing_ids(self) -> set[int]:
        """Return the tokens with which the template closes an answer, and a tool call."""
        closing = {self._special[self._end_of_turn]}
        turns = [_QUESTION, _CALL]
        with contextlib.suppress(SampleError):  # The template knows no tools.
            text = self.render(turns, [{"type": "function", "function": {"name": "tool"}}])
            closing.add(self.ids(text[slice(*self._answers(text, turns)[-1][1])])[-1])
        return closing

    def keeps_answers_whole(self, text: str, turns: list[Turn], tools: Tools) -> bool:
        """Templates drop earlier reasoning on purpose. One that drops a tool, a call or a whole turn is an error."""
        if tools and text == self.render(turns):
            raise SampleError(f'the chat template does not render "tools"; {_OTHER_TEMPLATE}')
        plain = _restored(text)
        for place, turn in enumerate(turns):
            if turn["role"] in ("system", "tool") and _text_of(turn).strip() not in plain:  # Or it is only quoted.
                probe: Turn = {**turn, "parts": ["PROBE" + _LITERAL]}
                if "PROBE" + _LITERAL not in self.render([*turns[:place], probe, *turns[place + 1 :]], tools):
                    raise SampleError(f"the chat template does not render this {turn['role']} turn; {_OTHER_TEMPLATE}")
        whole = True
        for turn, (start, end) in self._answers(text, turns):
            answer, own = _restored(text[start:end]), _text_of(turn)
            if any(answer.count(call["name"]) <= own.count(call["name"]) for call in turn.get("calls", [])):
                without: list[Turn] = [
                    Turn(role=each["role"], parts=each["parts"]) if each is turn else each for each in turns
                ]
                if text == self.render(without, tools):
                    raise SampleError(f"the chat template does not render a tool call; {_OTHER_TEMPLATE}")
            if self._channel_end and self._channel_end in own:
                raise SampleError("has a thought channel, which the chat template drops; put it between <think> tags")
            if any(answer.find("</think>") > answer.rfind(call["name"]) >= 0 for call in turn.get("calls", [])):
                raise SampleError("the chat template would write a tool call's reasoning after the call; remove it")
            whole = whole and all(piece.strip() in answer for piece in _THINK.split(own))
        return whole

    def _tried(self, turns: list[Turn]) -> str:
        try:
            return self.render(turns)
        except SampleError:
            return ""

    def _after_prompt(self, text: str, start: int) -> int:
        """What the generation prompt supplies of an answer, such as <think>, is not the model's to write."""
        begun = self._begun[self._switch(text, start)]
        return start + len(begun) if text.startswith(begun, start) else start

    def _switch(self, text: str, start: int) -> bool | None:
        """The one whose generation prompt supplies the most of this answer."""
        return max(
            self._begun, key=lambda switch: len(self._begun[switch]) * text.startswith(self._begun[switch], start)
        )

    def _ids(self, piece: str) -> list[int]:
        if piece in self._special:
            return [self._special[piece]]
        return self._encode_short(piece) if len(piece) <= _SHORT else self._encode(piece)

    def _encode(self, piece: str) -> list[int]:
        return self._plain.encode(_restored(piece), add_special_tokens=False).ids

    def _answers(self, text: str, turns: list[Turn]) -> list[tuple[Turn, tuple[int, int]]]:
        """Pair each assistant turn with the stretch of the text from after its header to its closing token."""
        spans, start = [], text.find(self._header)
        while start >= 0:
            start += len(self._header)
            following = text.find(self._opener, start)
            limit = following if following >= 0 else len(text)
            if (closing := text.find(self._end_of_turn, start, limit + len(self._opener))) >= 0:
                spans += self._around_results(text, start, closing + len(self._end_of_turn))
            elif others := list(self._spelling.finditer(text, start, limit)):  # Llama ends a tool call with <|eom|>.
                spans += self._around_results(text, start, others[-1].end())
            start = text.find(self._header, start)
        answers = [turn for turn in turns if turn["role"] == "assistant"]
        if self._results and any("calls" in turn and _text_of(turn).strip() for turn in turns[:-1]):
            raise SampleError("the chat template would write a tool call's own text after its result; remove that text")
        if len(spans) != len(answers):
            raise SampleError("the chat template does not render each assistant turn once; merge or remove turns")
        return list(zip(answers, spans, strict=True))

    def _around_results(self, text: str, start: int, end: int) -> list[tuple[int, int]]:
        """Gemma 4's templates make one turn of a call, its results and the answer. A call ends by opening a result."""
        spans = []
        for results in self._results.finditer(text, start, end) if self._results else ():
            spans.append((start, results.end(1)))
            start = results.end()
        return [*spans, (start, end)] if start < end else spans

    def _message(self, turn: Turn) -> dict[str, Any]:
        message: dict[str, Any] = {"role": turn["role"], "content": self._content(turn["parts"])}
        if "calls" in turn:
            message["tool_calls"] = [{"type": "function", "function": call} for call in self._guarded(turn["calls"])]
        return message

    def _content(self, parts: list[TurnPart]) -> str | list[dict[str, str]]:
        content: list[dict[str, str]] = []
        for part in parts:
            if not isinstance(part, str):
                content.append({"type": "image" if part is None else "video"})
            elif content and "text" in content[-1]:  # Joined, or a spelling could span two parts.
                content[-1]["text"] += part
            else:
                content.append({"type": "text", "text": part})
        texts = [entry for entry in content if "text" in entry]
        for entry in texts:
            entry["text"] = self._guarded(entry["text"])
        if self.needs_parts:
            return content or [{"type": "text", "text": ""}]
        return content if len(texts) < len(content) else "".join(entry["text"] for entry in texts)

    def _guarded(self, value: Any) -> Any:
        """Break each special token's spelling, in a text or anywhere in a JSON value."""
        if isinstance(value, str):
            return self._spelling.sub(_broken, value.replace(_BREAK, _BREAK + _LITERAL))
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        return [self._guarded(item) for item in value] if isinstance(value, list) else value

    def _find_turn_marks(self) -> None:
        """Find the assistant's header, the token that opens any turn, and the one that closes an answer."""
        asked = self.render([_QUESTION])
        before, _, after = self.render([_QUESTION, _ANSWER, _QUESTION]).removeprefix(asked).partition("ANSWER")
        # A reasoning model's prompt opens a <think> block that earlier turns lack, so take what both have.
        prompt = self.render([_QUESTION], generation_prompt=True).removeprefix(asked)
        header = commonprefix([before, prompt])  # noqa: RUF071 - these are not paths.
        self._begun: dict[bool | None, str] = {None: prompt.removeprefix(header)}
        for thinking in (True, False):  # A switch that also rewrites the earlier turns makes another conversation.
            other = self.render([_QUESTION], generation_prompt=True, thinking=thinking)
            if other != asked + prompt and other.startswith(asked + header):
                self._begun[thinking] = other.removeprefix(asked + header)
        self.gap = " " if before == f"{header} " else ""  # It joins an answer's first token, so the model writes it.
        if header and not self._spelling.search(header):  # Any text may hold a plain "Assistant:".
            header = asked.rpartition("QUESTION")[2] + header
        opener, end_of_turn = self._spelling.search(header), self._spelling.search(after)
        if not opener or not end_of_turn:
            raise SampleError("the chat template does not open and close assistant turns with special tokens")
        self._header, self._opener, self._end_of_turn = header, opener[0], end_of_turn[0]
        self._results = self._results_within_turns()
        # Gemma 4's larger models are asked with an empty thought, which their templates write before no answer.
        end = self._channel_end
        if end and self._begun[None].endswith(end) and end not in self.render([_QUESTION, _ANSWER]):
            self._empty_thought = self._begun[None]

    def _results_within_turns(self) -> re.Pattern[str] | None:
        """Return what matches a run of tool results, if the answer that follows them has no header."""
        text = self._tried([_QUESTION, _CALL, Turn(role="tool", parts=["RESULT"]), _ANSWER])
        between = re.search("(?s)RESULT(.*)ANSWER", text)
        if not between or self._header in between[1] or not (closing := self._spelling.findall(between[1])):
            return None
        opens, closes = map(re.escape, (self._spelling.findall(self._tried([_QUESTION, _CALL]))[-1], closing[-1]))
        return re.compile(f"(?s)({opens}).*?{closes}(?:{opens}.*?{closes})*")


def _number_calls(messages: list[dict[str, Any]]) -> None:
    """A template may name a result after the call with its id. Results come in the order of their calls."""
    waiting: list[str] = []
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [f"call_{place}_{number}" for number in range(len(calls))]
            message["tool_calls"] = [call | {"id": id_} for call, id_ in zip(calls, waiting, strict=True)]
        elif message["role"] == "tool" and waiting:
            message["tool_call_id"] = waiting.pop(0) if waiting[1:] else waiting[0]


def _is_json(content: Any) -> bool:
    try:
        return isinstance(content, str) and json.loads(content) is not None
    except (ValueError, RecursionError):
        return False


def _text_of(turn: Turn) -> str:
    return "".join(part for part in turn["parts"] if isinstance(part, str))


def _broken(spelling: re.Match[str]) -> str:
    return spelling[0] if _TYPEABLE.fullmatch(spelling[0]) else spelling[0][0] + _BREAK + spelling[0][1:]


def _restored(text: str) -> str:
    return re.sub(f"{_BREAK}({_LITERAL}?)", lambda match: _BREAK if match[1] else "", text) if _BREAK in text else text
