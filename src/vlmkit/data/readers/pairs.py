"""Take preference data apart into two samples that are read as any other, and join those into a pair."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vlmkit.config.schema import DataConfig
from vlmkit.data.conversation import VIDEO, Conversation, SampleError, Turn, count_places, is_supervised
from vlmkit.data.readers.columns import CHAT_KEYS, QUESTIONS, answer_messages
from vlmkit.data.readers.messages import is_chat, role_of
from vlmkit.data.readers.record import RawSample, is_empty, maybe_list, plain_key, quoted, unpacked

_ENDINGS = ("", "_response", "_answer", "_messages")


def sides(raw: RawSample, data: DataConfig) -> Iterator[tuple[RawSample, DataConfig]]:
    """Yield the sample with its chosen answer alone, then with its rejected one, each with the keys to read it by."""
    names = {plain_key(name): name for name, value in raw.fields.items() if not is_empty(value)}
    if isinstance(data.answer_key, list):
        raise SampleError("is a pair, whose answers are a column each; name one in data.answer_key")
    chosen, rejected = _column(names, "chosen", data.answer_key), _column(names, "rejected", data.rejected_key)
    if not rejected:
        raise SampleError(
            f"has no rejected answer among {quoted(list(raw.fields))}; objective=dpo needs chosen and rejected, or "
            "data.answer_key and data.rejected_key. Chats suit objective=sft, and prompts objective=grpo"
        )
    rest = {name: value for name, value in raw.fields.items() if name not in (chosen, rejected)}
    chat = next((names[key] for key in CHAT_KEYS if key in names), None)
    for column in (chosen, rejected):
        answer, keys = maybe_list(raw.fields.get(column)), replace(data, answer_key=None)
        if column is None:  # As in ms-swift, the sample's own answer is the chosen one.
            fields = rest
        elif is_chat(answer) and role_of(answer[0]) in ("user", "system"):
            asked = (*CHAT_KEYS, *QUESTIONS)  # A whole chat says them again.
            fields = {name: value for name, value in rest.items() if plain_key(name) not in asked} | {
                "messages": answer
            }
        elif chat:
            fields = rest | {
                chat: _with_answer(unpacked(rest[chat], chat), answer if is_chat(answer) else raw.fields[column])
            }
        else:
            fields, keys = rest | {column: raw.fields[column]}, replace(data, answer_key=column)
            if is_chat(answer):
                fields[column] = answer
        yield replace(raw, fields=fields), keys


def _column(names: dict[str, str], side: str, typed: str | None) -> str | None:
    if typed and plain_key(typed) not in names:
        raise SampleError(f'has nothing in "{typed}", which is to be the {side} answer; add it, or correct the key')
    usual = [plain_key(typed)] if typed else [side + ending for ending in _ENDINGS]
    return next((names[key] for key in usual if key in names), None)


def _with_answer(messages: Any, answer: Any) -> Any:
    """In place of the last one, if the chat ends with an answer."""
    if not is_chat(messages):
        return messages
    if isinstance(answer, list) and all(isinstance(each, str) for each in answer):
        if len(answer) > 1:
            raise SampleError(f"has {len(answer)} answers on one side of a pair; write a sample for each pair")
        answer = answer[0]
    asked = messages[:-1] if role_of(messages[-1]) == "assistant" else messages
    return [*asked, *answer_messages(answer)]


def as_pair(chosen: Conversation, rejected: Conversation) -> Conversation:
    """What both begin with is the prompt, and none of it is supervised."""
    if not all(side.turns and side.turns[-1]["role"] == "assistant" for side in (chosen, rejected)):
        raise SampleError("does not end with an answer on both sides; give chosen and rejected one each")
    turns = zip(map(_unsupervised, chosen.turns), map(_unsupervised, rejected.turns), strict=False)
    prompt = [one for one, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], turns)]
    answers = [side.turns[len(prompt) :] for side in (chosen, rejected)]
    if not all(answers):
        raise SampleError("has the same answer as chosen and as rejected, so there is nothing to prefer; remove it")
    if chosen.media() != rejected.media() or not all(is_supervised(each[0]) for each in answers):
        raise SampleError("has other prompts or media for chosen and rejected; they may differ only from an answer on")
    if any(count_places(each, place) for each in answers for place in (None, VIDEO)):
        raise SampleError("shows an image or a video after chosen and rejected part ways; end both before it")
    return replace(chosen, turns=prompt + answers[0], rejected=answers[1])


def _unsupervised(turn: Turn) -> Turn:
    return {**turn, "loss": False} if turn["role"] == "assistant" else turn
