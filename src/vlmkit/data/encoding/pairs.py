"""Join a pair's two encoded sides into one sample, in which they share the prompt."""

from collections.abc import Collection

import numpy as np

from vlmkit.data.batch import UNSUPERVISED, EncodedSample, with_answers
from vlmkit.data.conversation import SampleError


def shared_pair(chosen: EncodedSample, rejected: EncodedSample, media_ids: Collection[int]) -> EncodedSample:
    """They part at the first token that is supervised or differs, as when a template marks one answer as reasoned."""
    sides = chosen, rejected
    supervised = [np.flatnonzero(side.labels != UNSUPERVISED) for side in sides]
    end = min(places[0] for places in supervised) + 1  # Of the prompt.
    end = min([end, *np.flatnonzero(chosen.tokens[:end] != rejected.tokens[:end])])
    if not end or np.isin(chosen.tokens[end - 1 :], list(media_ids)).any():
        raise SampleError("the chat template writes another prompt for each answer; give both the same kind of answer")
    spans = [slice(end - 1, places[-1] + 1) for places in supervised]
    answers = [(side.tokens[span], side.labels[span]) for side, span in zip(sides, spans, strict=True)]
    if np.array_equal(answers[0][1], answers[1][1]):
        raise SampleError("has the same tokens as chosen and as rejected, so there is nothing to prefer; remove it")
    prompt = EncodedSample(chosen.tokens[:end], chosen.labels[:end], chosen.positions[:end], chosen.images)
    return with_answers(prompt, answers)
