"""Small data files."""

import json
from fractions import Fraction

import av
import numpy as np
from PIL import Image


def noise_image(path, height, width, seed=0):
    Image.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), dtype=np.uint8)).save(path)
    return path


def chat(*texts, images=()):
    """A sample whose texts go to the user and the assistant in turn."""
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return {"messages": messages, "images": [str(image) for image in images]}


def write_jsonl(path, samples):
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    return path


def write_video(path, frames, height=64, width=96, rate=10, stamps=None, rotation=0, keyframe_every=10):
    """An H.264 file whose frame n has the grey level 2n + 10 in its left half. `stamps` are in milliseconds."""
    with av.open(str(path), "w") as container:
        options = {"g": str(keyframe_every), "crf": "10", "sc_threshold": "0", "threads": "1"}
        stream = container.add_stream("libx264", rate=rate, options=options)
        stream.height, stream.width, stream.pix_fmt = height, width, "yuv420p"
        if stamps:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        texture = np.random.RandomState(0).randint(0, 256, (height, width, 3), dtype=np.uint8)
        for number in range(frames):
            picture = np.roll(texture, number, axis=0)
            picture[:, : width // 2] = 2 * number + 10
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            if stamps:
                frame.pts, frame.time_base = stamps[number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
