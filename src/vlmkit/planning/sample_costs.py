"""What each sample of an index costs to train on, for dealing rows to ranks."""

import numpy as np

from vlmkit.job.job import Job
from vlmkit.planning.flops import FlopCount


def sample_costs(job: Job, lengths: np.ndarray, images: np.ndarray) -> np.ndarray:
    """`images` is [samples, 2]: the sum of its images' tokens, and of their squares. Returns FLOPs."""
    tower, (tokens, squares) = job.architecture.tower, images.astype(np.float64).T
    typical, places = np.unique(np.rint(squares / np.maximum(tokens, 1)), return_inverse=True)
    spans = np.array([tower.span(size, job.config.data) for size in typical.tolist()])[places]
    patches = tokens * tower.patches_per_token
    return FlopCount(job).of_sample(lengths.astype(np.float64), patches, patches * spans)
