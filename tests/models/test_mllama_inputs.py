"""Llama 3.2 Vision's batch against its transformers processor."""

import torch
import torch.nn.functional as F

from tests.support.commands import make_job
from tests.support.measuring import fine_tune
from vlmkit.data.encoding.task_encoder import cook_record
from vlmkit.data.media.images import load_image
from vlmkit.verification.measure import training_data

TILES, TILE_TOKENS, IMAGE_TOKENS = 4, 17, 96


def test_ids_tiles_aspect_ratios_and_the_text_that_sees_each_tile(checkpoint, chats):
    data = training_data(make_job(*fine_tune(checkpoint("mllama"), chats)))
    encoder, reader = data.encoder, data.train_corpus.reader()
    for sample in (cook_record(reader[number]) for number in range(11)):
        content = [
            [{"type": "text", "text": part} if part else {"type": "image"} for part in turn["parts"]]
            for turn in sample.turns
        ]
        messages = [{"role": turn["role"], "content": parts} for turn, parts in zip(sample.turns, content, strict=True)]
        text, images = encoder.processor.apply_chat_template(messages), [load_image(image) for image in sample.images]
        theirs = encoder.processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt")
        ours = encoder.batch([[encoder.encode_sample(sample)]])
        assert torch.equal(ours.tokens, theirs["input_ids"][0])
        assert encoder.feature_id not in ours.labels
        if not images:
            assert not ours.cross_gates.any()
            continue

        def by_tile(per_token, count=len(images)):  # noqa: B008
            return per_token.unflatten(0, (count, IMAGE_TOKENS))[:, : TILES * TILE_TOKENS].unflatten(1, (TILES, -1))

        patches = F.unfold(theirs["pixel_values"][0].flatten(0, 1), 14, stride=14).mT
        assert torch.equal(by_tile(ours.images.pixels)[:, :, 1:].flatten(0, 1), patches)
        assert torch.equal(by_tile(ours.images.table_rows)[:, 0, 0, 1] // TILES, theirs["aspect_ratio_ids"][0])
        assert list(ours.images.segments.lengths[::2]) == (theirs["aspect_ratio_mask"][0].sum(1) * TILE_TOKENS).tolist()

        sees = torch.zeros(len(ours.images.pixels), len(ours.tokens), dtype=torch.bool)
        spans = torch.arange(len(ours.tokens)).split(ours.cross_queries.lengths)
        for span, keys in zip(spans, ours.cross_key_index.split(ours.cross_keys.lengths), strict=True):
            sees[keys[:, None], span] = ours.cross_gates[span, 1]
        assert torch.equal(by_tile(sees).all(2).permute(2, 0, 1), theirs["cross_attention_mask"][0].bool())
