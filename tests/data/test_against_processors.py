"""Token ids, pixels and positions are those of transformers' processors, for images and for video."""

import dataclasses
import json
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

from tests.support.commands import make_job, train_on_ranks, vlmkit
from tests.support.data import conversations, encode_all, model_words, open_data
from tests.support.ranks import run_alone
from tests.support.samples import chat, noise_image, write_jsonl, write_video
from vlmkit.data.conversation import SampleError
from vlmkit.data.media import video as video_module
from vlmkit.data.media.video import Sampling, load_frames, sampled
from vlmkit.engine.engine import build_chunks
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.parallel import groups
from vlmkit.verification.oracle import chat_text


def all_frames(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)])


def processed(processor, sample, folder=Path(), rate=10, **options):
    """What transformers makes of a row with marks. It gets every frame of a video, and samples them itself."""
    messages = []
    for message in sample["messages"]:
        pieces = message["content"].replace("<image>", "\0image\0").replace("<video>", "\0video\0").split("\0")
        content = [{"type": piece} if n % 2 else {"type": "text", "text": piece} for n, piece in enumerate(pieces)]
        messages.append({"role": message["role"], "content": content})
    images = [Image.open(folder / name) for name in sample["images"]]
    if videos := [all_frames(name) for name in sample.get("videos", [])]:
        options |= {"videos": videos, "video_metadata": [VideoMetadata(len(each), fps=rate) for each in videos]}
    text = chat_text(processor, messages)
    return processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt", **options)


def rope_positions(model, inputs):
    names = ("input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw")
    return model.model.get_rope_index(**{name: inputs.get(name) for name in names})[0][:, 0].T.numpy()


def pixels_of(sample):
    return torch.cat([image.pixels for image in sample.images])


@pytest.fixture(scope="module")
def oracle(checkpoint):
    folder = checkpoint("qwen3_vl")
    return AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)


@pytest.fixture
def mixed():
    """A video then an image, an image then two videos, and text alone. One video has an odd number of frames taken."""
    long, short = write_video("long.mp4", 37), write_video("short.mp4", 6, 130, 70)
    image = noise_image("a.png", 70, 130)
    return [
        chat("See:<video> then <image>?", "yes", images=[image]) | {"videos": [long]},
        chat("<image>q", "a", "<video><video>", "both", images=[image]) | {"videos": [short, long]},
        chat("q", "text"),
    ]


def test_qwen3_vl_images(qwen, oracle, chats):
    model, processor = oracle
    _, encoded = encode_all(*qwen, f"data.train={chats}")
    for line, ours in zip(chats.read_text().splitlines(), encoded, strict=True):
        theirs = processed(processor, json.loads(line), chats.parent)
        assert ours.tokens.tolist() == theirs["input_ids"][0].tolist()
        assert np.array_equal(ours.positions, rope_positions(model, theirs))
        assert torch.equal(pixels_of(ours), theirs["pixel_values"]) if ours.images else "pixel_values" not in theirs


def test_llama4_images(checkpoint, chats):
    processor = AutoProcessor.from_pretrained(checkpoint("llama4"))
    _, encoded = encode_all(*model_words(checkpoint("llama4")), f"data.train={chats}")
    for line, ours in zip(chats.read_text().splitlines(), encoded, strict=True):
        theirs = processed(processor, json.loads(line), chats.parent)
        assert ours.tokens.tolist() == theirs["input_ids"][0].tolist()
        assert ours.positions[:, 0].tolist() == list(range(len(ours.tokens)))
        assert bool(ours.images) == ("pixel_values" in theirs)
        if ours.images:  # Cut as the model's own Unfold cuts them; we add a place for the class token.
            patches = F.unfold(theirs["pixel_values"].float(), 14, stride=14).mT
            assert torch.equal(pixels_of(ours).float().view(len(patches), -1, patches.shape[2])[:, :-1], patches)


@pytest.mark.parametrize(("fps", "most"), [(None, None), (5, None), (5, 9)])
def test_qwen3_vl_video(qwen, oracle, checkpoint, mixed, fps, most):
    processor = AutoProcessor.from_pretrained(checkpoint("qwen3_vl"))
    processor.video_processor.fps, processor.video_processor.max_frames = fps or 2, most or 768
    keys = [f"data.video_fps={fps or 'null'}", f"data.video_max_frames={most or 'null'}"]
    _, encoded = encode_all(*qwen, f"data.train={write_jsonl(Path('data.jsonl'), mixed[:2])}", *keys)
    for sample, ours, order in zip(mixed, encoded, (-1, 1), strict=False):
        theirs = processed(processor, sample)
        assert ours.tokens.tolist() == theirs["input_ids"][0].tolist()
        assert np.array_equal(ours.positions, rope_positions(oracle[0], theirs))
        assert torch.equal(pixels_of(ours), torch.cat([theirs["pixel_values"], theirs["pixel_values_videos"]][::order]))


def test_frame_lists_and_prepared_shards_give_the_video_of_the_file(qwen):
    for number, frame in enumerate(all_frames(write_video("a.mp4", 23))):
        Image.fromarray(frame).save(f"{number}.png")
    frames = [f"{number}.png" for number in range(23)]
    inline = [{"type": "video", "video": frames, "fps": 10}, {"type": "text", "text": "q"}]
    samples = [chat("q", "a") | {"video": "a.mp4"}, chat("q", "a") | {"video": frames, "fps": 10}, chat(inline, "a")]
    path = write_jsonl(Path("data.jsonl"), [*samples, chat("q", "a") | {"video": frames[:1]}])
    assert vlmkit("data", "prepare", f"data.train={path}", "--out", "shards").status == 0
    (*direct, still), (*sharded, _) = (encode_all(*qwen, f"data.train={each}")[1] for each in (path, "shards"))
    for other in direct[1:] + sharded:
        assert np.array_equal(other.tokens, direct[0].tokens) and torch.equal(pixels_of(other), pixels_of(direct[0]))
    assert len(still.images) == 1


def test_packed_video_and_images_give_the_logits_of_transformers(qwen, oracle, mixed):
    words = [*qwen, f"data.train={write_jsonl(Path('data.jsonl'), mixed)}"]
    job, (encoder, encoded) = make_job(*words), encode_all(*words)

    @torch.no_grad()
    def compare():
        (model,) = build_chunks(job, groups.join(job.layout, torch.device("cpu"), seed=0), starting_weights(job))
        ours = model.eval()(dataclasses.replace(encoder.batch([encoded]), labels=None))
        theirs = torch.cat([oracle[0](**processed(oracle[1], sample)).logits[0] for sample in mixed])
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)

    run_alone(compare)


def test_packed_video_trains_as_in_transformers_also_under_context_parallelism(qwen, oracle, mixed):
    model, processor = oracle
    words = [*qwen, f"data.train={write_jsonl(Path('data.jsonl'), mixed)}", "train.global_batch=1", "freeze=none"]
    labels = [torch.from_numpy(sample.labels) for sample in encode_all(*words)[1]]

    def measure():
        logits = torch.cat([model(**processed(processor, sample)).logits[0] for sample in mixed])
        (loss := F.cross_entropy(logits, torch.cat(labels))).backward()
        return loss.item(), torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm().item()

    loss, norm = run_alone(measure)
    for degree in (1, 2):
        (step,) = train_on_ranks(*words, f"parallel.cp={degree}", f"run.dir=cp{degree}")
        assert step["samples"] == 3
        assert step["loss"] == pytest.approx(loss, rel=1e-5)
        assert step["grad_norm"] == pytest.approx(norm, rel=1e-4)


def frame_numbers(video):
    every = [frame.tobytes() for frame in all_frames(video["source"])]
    return [every.index(frame.tobytes()) for frame in load_frames(video)]


def test_a_variable_rate_video_is_sampled_by_time():
    stamps = [*range(0, 1000, 20), *range(1000, 4001, 250)]  # Fast for a second, then slow.
    path = write_video(Path("phone.mp4").absolute(), len(stamps), stamps=stamps)
    video = sampled({"source": str(path), "fps": None}, Sampling(fps=2, min_frames=2, max_frames=5))
    assert video["clip"]["seconds"] == pytest.approx([0, 1, 2, 3, 4])
    assert frame_numbers(video) == [stamps.index(1000 * second) for second in range(5)]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "mov", "ts", "avi"])
def test_each_container_gives_the_chosen_frames(suffix):
    path = write_video(Path(f"a.{suffix}").absolute(), 100)
    video = sampled({"source": str(path), "fps": None}, Sampling(fps=2, min_frames=2, max_frames=4))
    assert frame_numbers(video) == [0, 33, 66, 99]
    assert video["clip"]["seconds"] == pytest.approx([0, 3.3, 6.6, 9.9])


def test_only_the_frames_from_each_keyframe_on_are_decoded(monkeypatch):
    video = sampled({"source": str(write_video(Path("a.mp4").absolute(), 120)), "fps": None}, Sampling(2, 2, 3))
    seen, frame_at = [], video_module._frame_at
    monkeypatch.setattr(
        video_module, "_frame_at", lambda frames, at: frame_at((seen.append(f) or f for f in frames), at)
    )
    assert frame_numbers(video) == [0, 60, 119]
    assert len(seen) == 1 + 1 + 10


def test_a_video_filmed_sideways_is_turned_upright():
    path = write_video(
        Path("a.mp4").absolute(), 4, rotation=-90
    )  # To be turned clockwise, so its left side is the top.
    video = sampled({"source": str(path), "fps": None}, Sampling(2, 2, 2))
    first = next(load_frames(video))
    assert first.shape[:2] == (video["clip"]["height"], video["clip"]["width"]) == (96, 64)
    assert first[:40].std() < 2 < first[56:].std()


def test_a_video_past_the_frame_limit_or_cut_short_is_refused(monkeypatch):
    path = Path("a.mp4").absolute()
    with (
        av.open(str(write_video("plain.mp4", 30))) as plain,
        av.open(str(path), "w", options={"movflags": "faststart"}) as out,
    ):
        stream = out.add_stream_from_template(plain.streams.video[0])
        for packet in (packet for packet in plain.demux(video=0) if packet.size):
            packet.stream = stream
            out.mux(packet)
    content = path.read_bytes()
    with pytest.raises(SampleError, match="cut short"):
        sampled({"source": content[: len(content) // 2], "fps": None}, Sampling(2, 2, 4))
    monkeypatch.setattr(video_module, "MAX_VIDEO_FRAMES", 29)
    with pytest.raises(SampleError, match="limit of 29 frames"):
        sampled({"source": content, "fps": None}, Sampling(2, 2, 4))


@pytest.mark.parametrize(("kind", "budget"), [("qwen3_vl", 40), ("llama4", 40)])
def test_many_images_shrink_to_the_budget_and_few_are_left_alone(checkpoint, kind, budget):
    big, small = noise_image("big.png", 300, 260), noise_image("small.png", 50, 50)
    samples = [chat("q", "a", images=[big] * count + [small]) for count in (1, 4, 12)]
    words = [*model_words(checkpoint(kind)), f"data.train={write_jsonl(Path('data.jsonl'), samples)}"]
    _, unlimited = encode_all(*words)
    encoder, corpus = open_data(*words, f"data.max_image_tokens={budget}")
    few, many = (encoder.encode_sample(sample) for sample in conversations(corpus))
    assert torch.equal(pixels_of(few), pixels_of(unlimited[0]))
    assert len(many.images) == 5 and len(many.tokens) == corpus.lengths[1]
    assert (many.tokens == encoder.feature_id).sum() <= budget < (unlimited[1].tokens == encoder.feature_id).sum()
    assert f"more than data.max_image_tokens={budget}" in next(corpus.problems()).reason


def test_a_video_shrinks_to_the_budget(qwen):
    path = write_jsonl(Path("data.jsonl"), [chat("q", "a") | {"video": write_video("a.mp4", 20, 128, 128)}])
    _, (whole,) = encode_all(*qwen, f"data.train={path}")
    _, (shrunk,) = encode_all(*qwen, f"data.train={path}", "data.max_image_tokens=20")
    assert [image.features for image in whole.images + shrunk.images] == [16, 16, 9, 9]
