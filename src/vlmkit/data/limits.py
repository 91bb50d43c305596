"""The largest inputs that are read. Each is checked before the thing is allocated."""

MAX_RECORD_CHARACTERS = 128 * 2**20  # One line of a JSONL file, or one entry of a JSON array.
MAX_IMAGE_PIXELS = 160_000_000  # Also of a video frame. Pillow's own limit lies just above.
MAX_VIDEO_FRAMES = 2_000_000  # In a file or a list.
MAX_SAMPLED_FRAMES = 4096  # That the model sees of one video.
