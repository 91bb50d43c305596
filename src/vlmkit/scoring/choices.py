"""Which option of a multiple-choice question an answer picks."""

import re

from vlmkit.scoring.texts import normalized

_LABEL = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[.):][ \t]+")
_USUAL_LETTERS = "ABCDEFGH"  # "I" is more often a word.
# From the surest sign to the weakest. Of several matches the last counts, as it follows any weighing of the options.
_SIGNS = (
    r"(?i:answer)\W*(?:(?i:is|option)\W+)*(?![AI] (?!is\b|because\b|since\b|as\b)[a-z])({letter})\b",
    r"\A\W*({letter})(?:[.,):\n]|\*\*)",
    r"\(({letter})\)",
    r"(?<![\w'-])(?!(?:(?<![^\n])|(?<=[.!?:] ))[AI] (?!is\b)[a-z])({letter})(?![\w'-])",  # Not "A cat ...".
)


def options_in(prompt: str) -> dict[str, str]:
    """Return their texts by their letters. Of several lists, the last one counts."""
    options: dict[str, str] = {}
    for line in prompt.splitlines():
        letter, start = None, 0
        for label in _LABEL.finditer(line):  # Any other letter is an initial, as in "John F. Kennedy".
            if label[1] == chr(ord("A") + len(options)) or (label[1] == "A" and not letter):
                if letter:
                    options[letter] = line[start : label.start()].strip()
                letter, start = label[1], label.end()
                options = (options if letter != "A" else {}) | {letter: line[start:].strip()}
    return options if len(options) > 1 else {}


def picked(answer: str, options: dict[str, str]) -> str | None:
    letters = "".join(options) or _USUAL_LETTERS
    if (bare := re.fullmatch(r"\W*([A-Za-z])\W*", answer)) and bare[1].upper() in letters:
        return bare[1].upper()
    for plain in (lambda text: text.lower().rstrip("."), normalized):  # The first tells -1 from 1, and 1.5 from 15.
        if same := [letter for letter, text in options.items() if plain(text) == plain(answer)]:
            return same[0]
    if options and options_in(answer) == options:  # To repeat the list picks none.
        answer = "\n".join(line for line in answer.splitlines() if not _LABEL.match(line))
    answer = re.sub(rf"\b[{letters}](?:(?:,? or|,) [{letters}]\b)+", "", answer)  # "A, B or C" picks none.
    for sign in _SIGNS:
        if found := re.findall(sign.format(letter=f"[{letters}]"), answer):
            return found[-1]
    mentions = [
        (mention.end(), len(text), letter)
        for letter, text in options.items()
        for mention in re.finditer(rf"(?<!\w){re.escape(text.rstrip('.') or text)}(?!\w)", answer, re.IGNORECASE)
    ]
    return max(mentions)[2] if mentions else None
