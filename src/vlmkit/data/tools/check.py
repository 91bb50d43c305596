"""Find what an index, which reads only headers, cannot: media that fail when they are decoded."""

from collections.abc import Callable, Iterator

from vlmkit.data.conversation import Problem, SampleError
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder, cook_record
from vlmkit.data.index import SampleIndex
from vlmkit.data.workers import in_chunks, map_on_cores


def encode_everything(
    index: SampleIndex, encoder: ChatTaskEncoder, advance: Callable[[int], object]
) -> Iterator[Problem]:
    """Encode each sample with media as training would, on all cores."""

    def encode(numbers: list[int]) -> tuple[int, list[Problem]]:
        reader, problems = index.reader(), []
        for sample in (cook_record(reader[number]) for number in numbers):
            try:
                if sample.images or sample.videos:
                    encoder.encode_sample(sample)
            except SampleError as error:
                problems.append(sample.problem(error))
        reader.close()
        return len(numbers), problems

    for count, problems in map_on_cores(encode, in_chunks(range(index.usable_samples), most=128)):
        advance(count)
        yield from problems
