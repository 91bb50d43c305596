"""The cache against attention over whole sequences, and who gets its slots."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from vlmkit.data.batch import Segments
from vlmkit.data.encoding.visuals import Prompt
from vlmkit.inference.waiting import Completion, Waiting
from vlmkit.nn.cache import Cache, KeyStore, Reach

HOST = torch.device("cpu")
FIRST_SEEN = {
    Reach(): lambda last: 0,
    Reach(chunk=7): lambda last: last // 7 * 7,
    Reach(window=5): lambda last: max(0, last - 4),
    Reach(window=20): lambda last: max(0, last - 19),
}


@pytest.mark.parametrize("reach", FIRST_SEEN, ids=str)
def test_a_token_sees_its_own_samples_keys_while_slots_are_reused_and_the_cache_changes_size(reach):
    rng, cache, held = np.random.default_rng(0), Cache(HOST), []
    torch.manual_seed(0)
    for _ in range(40):
        lengths = rng.integers(1, 30, rng.integers(not held, 3)).tolist()
        cache.slots = len(held) + len(lengths) + int(rng.integers(2))
        cache.tokens = max([*lengths, *map(len, held)]) + int(rng.integers(1, 20))
        if lengths:
            rows, segments = torch.randn(sum(lengths) + 1, 2, 2, 8), Segments.of([*lengths, 1])
            cache.begin_prompts(lengths)
            KeyStore(cache, "layer", reach).fill(*rows.unbind(1), segments, segments)
            held += rows[:-1].split(lengths)
        cache.begin_step()
        queries, rows = torch.randn(len(held) + 1, 6, 8), torch.randn(len(held) + 1, 2, 2, 8)  # The last is padding.
        store = KeyStore(cache, "layer", reach)
        store.append(*rows.unbind(1))
        held = [torch.cat([own, new[None]]) for own, new in zip(held, rows, strict=False)]
        for own, query, output in zip(held, queries, store.attend(queries), strict=False):
            key, value = own[FIRST_SEEN[reach](len(own) - 1) :].permute(1, 2, 0, 3)
            expected = F.scaled_dot_product_attention(query[:, None], key, value, enable_gqa=True)[:, 0]
            torch.testing.assert_close(output, expected)
        if rng.random() < 0.8:
            cache.release(slot := int(rng.integers(len(held))))
            held[slot] = held[-1]
            held.pop()


def test_a_prompt_finds_zeros_where_another_answer_was():
    cache = Cache(HOST)
    cache.slots = 2
    cache.begin_prompts([3, 4])
    cache.state("layer", (1,), torch.int64).copy_(torch.tensor([[5], [6]]))
    cache.release(0)
    cache.begin_prompts([2])
    cache.begin_step()
    assert cache.state("layer", (1,), torch.int64).tolist() == [[6], [0]] and cache.active.tolist() == [5, 3]


def passes(lengths, limits, slots):
    """With no model: each pass's new prompts' lengths, its answers in flight, and the cache's slots and tokens."""
    prompts = (Prompt(*[np.zeros(length)] * 3, ()) for length in lengths)
    waiting, cache, live, seen = Waiting(map(Completion, prompts, limits), slots), Cache(HOST), [], []
    while (arriving := waiting.admit(live, cache)) or live:
        new = [len(each.prompt.tokens) for each in arriving]
        cache.begin_prompts(new) if new else cache.begin_step()
        live += arriving
        assert len(live) <= cache.slots <= slots and cache.lengths.max() <= cache.tokens
        seen.append((new, len(live), (cache.slots, cache.tokens)))
        for each in arriving or live:
            each.tokens.append(0)
        for slot in reversed([slot for slot, each in enumerate(live) if not each.is_live]):
            cache.release(slot)
            live[slot] = live[-1]
            live.pop()
    assert sorted(length for new, _, _ in seen for length in new) == sorted(lengths)
    return seen


def test_prompts_go_in_longest_first_as_soon_as_a_slot_is_free_and_the_cache_keeps_its_size():
    seen = passes([10, 50, 20, 40, 30], [2, 9, 2, 2, 2], slots=2)
    assert [new for new, _, _ in seen if new] == [[50, 40], [30], [20], [10]]
    assert len(seen) == 4 + 8 and {size for _, _, size in seen} == {(2, 59)}  # The longest answer's steps, and no more.


def test_one_long_prompt_neither_makes_all_slots_as_long_nor_slows_the_rest():
    seen = passes([100] * 300 + [9000] + [100] * 300, [20] * 601, slots=32)
    assert max(slots * tokens for _, _, (slots, tokens) in seen) <= 16384
    assert sum(not new for new, _, _ in seen) <= 19 * (600 // 32 + 2)


def test_a_high_limit_takes_room_only_when_an_answer_needs_it():
    assert list(dict.fromkeys(size for _, _, size in passes([10, 10], [3, 1500], slots=2))) == [
        (2, 522),
        (1, 1034),
        (1, 1510),
    ]


def test_only_a_window_of_an_endless_input_is_read():
    read = []

    def endless():
        while True:
            read.append(1)
            yield Completion(Prompt(*[np.zeros(5)] * 3, ()), 4)

    assert len(Waiting(endless(), 3).admit([], Cache(HOST))) == 3 and len(read) == 24
