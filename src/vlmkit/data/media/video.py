"""Choose a video's frames by their time stamps, and decode only those.

Energon's decoder takes frame numbers for times, so it returns other frames of a phone's variable-rate file.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vlmkit.data.conversation import Clip, Media, SampleError, Video, VideoSettings
from vlmkit.data.media.images import load_image, media_name, open_media, upright_size
from vlmkit.data.paths import MAX_IMAGE_PIXELS, MAX_VIDEO_FRAMES

_CONTAINERS = "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,ogg,asf,gif"  # No playlists, which name other files and URLs.
_ROUNDING = 1e-6  # Seconds.


@dataclass(frozen=True)
class Sampling:
    fps: float
    min_frames: int
    max_frames: int

    def spread(self, frames: int, rate: float) -> np.ndarray:
        """Return evenly spaced places from the first frame to the last, as many as transformers takes."""
        wanted = frames if rate == self.fps else int(frames / rate * self.fps)
        return np.linspace(0, frames - 1, min(max(wanted, self.min_frames), self.max_frames, frames))


def sampled(video: Video, sampling: Sampling) -> Video:
    """Return the video with its clip. Of a list, only the chosen frames are kept."""
    source, settings = video["source"], video.get("settings", VideoSettings())
    most = min(sampling.max_frames, settings.get("max_frames", sampling.max_frames))
    sampling = replace(sampling, fps=settings.get("fps", sampling.fps), max_frames=most)
    if isinstance(source, list):
        chosen = _sample_list(source, video["fps"] or sampling.fps, sampling, settings)
    else:
        chosen = Video(source=source, fps=None, clip=_sample_file(source, sampling, settings))
    if "max_pixels" in settings:
        chosen["clip"]["max_pixels"] = settings["max_pixels"]
    return chosen


def _span(times: np.ndarray, settings: VideoSettings) -> tuple[int, int]:
    """Return the place of the first frame from the start to the end, and how many there are."""
    start, end = settings.get("video_start", 0), settings.get("video_end", np.inf)
    within = np.flatnonzero((times >= start - _ROUNDING) & (times <= end + _ROUNDING))
    if not len(within):
        raise SampleError(
            f"its video has no frame from {start:g} to {end:g} s, and the last is at {times[-1]:g} s; mend the span"
        )
    return int(within[0]), len(within)


def _sample_list(source: list[Media], rate: float, sampling: Sampling, settings: VideoSettings) -> Video:
    _check_frame_count(len(source), "the list of frames")
    first, count = _span(np.arange(len(source)) / rate, settings)
    numbers = (first + sampling.spread(count, rate).round().astype(int)).tolist()
    frames = [source[number] for number in numbers]
    (height, width), *others = sizes = [upright_size(frame) for frame in frames]
    if odd := next((size for size in others if size != (height, width)), None):
        raise SampleError(
            f"the frame {media_name(frames[sizes.index(odd)])} is {odd[1]} x {odd[0]} but the first is "
            f"{width} x {height}; give a video's frames one size"
        )
    clip = Clip(picks=[], seconds=[number / rate for number in numbers], height=height, width=width)
    return Video(source=frames, fps=rate, clip=clip)


def load_frames(video: Video) -> Iterator[np.ndarray]:
    """Yield the clip's upright [height, width, 3] frames one by one, so that the caller can shrink each."""
    source = video["source"]
    if isinstance(source, list):
        yield from (np.array(load_image(frame)) for frame in source)
        return
    with _opened(source) as (container, stream):
        decoded, reached = _decode(container, stream), stream.start_time or 0
        for keyframe, stamp in video["clip"]["picks"]:
            if keyframe > reached:
                container.seek(keyframe, stream=stream)
                decoded = _decode(container, stream)
            frame = _frame_at(decoded, stamp)
            if frame is None:  # Some containers seek only roughly.
                container.seek(0)
                frame = _frame_at(decoded := _decode(container, stream), stamp)
            if frame is None or frame.is_corrupt:
                raise ValueError("a frame is missing or damaged")
            reached = stamp
            # PyAV keeps its converter's threads, and a worker forked afterwards would wait for them for ever.
            pixels = frame.to_ndarray(format="rgb24", threads=1)
            yield np.ascontiguousarray(np.rot90(pixels, _quarter_turns(frame)))


def _is_unstamped(container: Any, stream: Any) -> bool:
    """AVI cannot tell when a reordered frame is shown, so such frames are counted from the start."""
    return container.format.name == "avi" and stream.codec_context.has_b_frames


def _decode(container: Any, stream: Any) -> Iterator[Any]:
    for number, frame in enumerate(container.decode(stream)):
        if _is_unstamped(container, stream):
            frame.pts = number
        yield frame


def _frame_at(decoded: Iterator[Any], stamp: int) -> Any:
    frame = next((frame for frame in decoded if frame.pts is not None and frame.pts >= stamp), None)
    return frame if frame is not None and frame.pts == stamp else None


def _quarter_turns(frame: Any) -> int:
    return round(frame.rotation / 90) % 4


@contextlib.contextmanager
def _opened(media: Media) -> Iterator[tuple[Any, Any]]:
    import av  # Only where there is video, so a machine without it still trains on images.

    name = media_name(media)
    options = {"format_whitelist": _CONTAINERS, "max_pixels": str(MAX_IMAGE_PIXELS)}
    try:
        with open_media(media, "video") as file, av.open(file, "r", options=options) as video:
            if not video.streams.video:
                raise ValueError("it has no picture")
            stream = video.streams.video[0]
            if stream.codec_context is None:
                raise ValueError("its codec is not known")
            if stream.codec_context.width * stream.codec_context.height > MAX_IMAGE_PIXELS:
                raise SampleError(f"the video {name} has more than {MAX_IMAGE_PIXELS:,} pixels a frame; shrink it")
            stream.codec_context.thread_count = 1  # There is a worker for each core.
            yield video, stream
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SampleError(f"the video {name} cannot be read ({reason}); replace it, or convert it to MP4") from None


def _check_frame_count(count: int, what: str) -> None:
    if count > MAX_VIDEO_FRAMES:
        raise SampleError(f"{what} has more than the limit of {MAX_VIDEO_FRAMES:,} frames; cut it into pieces")


def _sample_file(media: Media, sampling: Sampling, settings: VideoSettings) -> Clip:
    with _opened(media) as (container, stream):
        stamps, keyframes = _time_stamps(container, stream, f"the video {media_name(media)}")
        times, stated_rate = (stamps - stamps[0]) * float(stream.time_base), float(stream.average_rate or 0)
    with _opened(media) as (container, stream):  # Only a decoded frame tells how the camera was held.
        first = next(container.decode(stream), None)
        if first is None:
            raise ValueError("it has no frames")
    steady = stated_rate and np.abs(times * stated_rate - np.arange(len(stamps))).max() < 0.25
    times = np.arange(len(stamps)) / stated_rate if steady else times
    skipped, count = _span(times, settings)
    stamps, times = stamps[skipped : skipped + count], times[skipped : skipped + count]
    if steady or count == 1:
        numbers = sampling.spread(count, stated_rate or sampling.fps).round().astype(int)
    else:  # The frames nearest to evenly spaced times.
        rate = (count - 1) / (times[-1] - times[0])
        nearest = np.interp(times[0] + sampling.spread(count, rate) / rate, times, np.arange(count))
        numbers = np.unique(nearest.round().astype(int))
    starts = keyframes[(np.searchsorted(keyframes, stamps[numbers], side="right") - 1).clip(min=0)]
    height, width = (first.width, first.height) if _quarter_turns(first) % 2 else (first.height, first.width)
    picks = np.stack([starts, stamps[numbers]], axis=1).tolist()
    return Clip(picks=picks, seconds=times[numbers].tolist(), height=height, width=width)


def _time_stamps(container: Any, stream: Any, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Return those of all frames and of the keyframes, from the packets alone."""
    _check_frame_count(stream.frames, what)
    stamps: list[int] = []
    keyframes: list[int] = []
    packets = 0
    for packet in container.demux(stream):
        if not packet.size:
            continue
        packets += 1
        _check_frame_count(packets, what)
        if _is_unstamped(container, stream):
            packet.pts, packet.is_keyframe = packets - 1, packets == 1
        if packet.is_corrupt or packet.pts is None:
            raise ValueError("it is cut short or damaged" if packet.is_corrupt else "its frames have no time stamps")
        if not packet.is_discard:
            stamps.append(packet.pts)
        if packet.is_keyframe:
            keyframes.append(packet.pts)
    if not stamps or ("mp4" in container.format.name and packets < len(stream.index_entries)):
        raise ValueError("it is cut short")
    return np.unique(stamps), np.unique(keyframes or stamps[:1])
