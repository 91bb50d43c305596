"""The training samples that a run began with. Each one's place depends on all their lengths, so it keeps those."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from vlmkit.base.errors import InputError
from vlmkit.base.files import flush_to_disk
from vlmkit.base.text import counted
from vlmkit.data.corpus import Corpus, CorpusReader
from vlmkit.data.order import Quota

ROSTER_FORMAT = 1


def write_roster(path: Path, corpus: Corpus) -> None:
    facts = {"format": ROSTER_FORMAT, "digest": corpus.digest, "draws": corpus.draws, "blend": _blend(corpus)}
    arrays = {"keys": corpus.keys(), "lengths": corpus.lengths, "image_tokens": corpus.image_tokens()}
    arrays |= {"questions": corpus.questions(), "media": corpus.media()[:, 1]}
    np.savez(partial := path.with_name(f".{path.name}"), allow_pickle=False, facts=json.dumps(facts), **arrays)
    flush_to_disk(partial)
    partial.replace(path)


def trained_on(path: Path) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the fingerprints of a run's questions and of its media, if its roster has them."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            return stored["questions"], stored["media"]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None


def _blend(corpus: Corpus) -> list[list[float | None]]:
    return [[member.index.source.weight, member.index.source.repeats] for member in corpus.members]


def as_the_run_began(found: Corpus, path: Path, say: Callable[[str], None]) -> Corpus:
    """Return the run's own samples if some are gone and nothing else has changed. A resume refuses the rest."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            facts = json.loads(str(stored["facts"]))
            if facts["format"] > ROSTER_FORMAT:
                raise InputError(f"{path} has format {facts['format']}, from a newer vlmkit; upgrade to open it")
            if facts["digest"] == found.digest or facts["blend"] != _blend(found) or not len(found.lengths):
                return found
            keys, lengths, image_tokens = stored["keys"], stored["lengths"], stored["image_tokens"]
    except FileNotFoundError:
        return found
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read ({error}); delete it, and the run writes it again") from None
    now = found.keys()
    order = now.argsort(kind="stable")
    places = order[np.searchsorted(now, keys, sorter=order).clip(max=len(now) - 1)]
    is_there = now[places] == keys
    if len(now) > is_there.sum() or not np.isin(now, keys).all() or (found.lengths[places] != lengths)[is_there].any():
        return found
    corpus = _FirstCorpus(found, np.where(is_there, places, -1), lengths, image_tokens)
    corpus.digest, corpus.draws = facts["digest"], tuple(Quota(*each) for each in facts["draws"])
    if corpus.lost:
        lost = counted(len(corpus.lost), "sample")
        say(f"Warning: {lost} of this run can no longer be read. The others keep their places.")
    return corpus


class _FirstCorpus(Corpus):
    def __init__(self, found: Corpus, places: np.ndarray, lengths: np.ndarray, image_tokens: np.ndarray) -> None:
        """`places` has each sample's number among those found, or -1."""
        super().__init__(found.members)
        self._places, self.lengths, self._image_tokens = places, lengths, image_tokens
        self.lost = frozenset(np.flatnonzero(places < 0).tolist())
        self.bad_samples = max(0, self.bad_samples - len(self.lost))  # They count when their step comes.

    def image_tokens(self) -> np.ndarray:
        return self._image_tokens

    def reader(self) -> CorpusReader:
        return CorpusReader(self, self._places)
