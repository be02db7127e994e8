"""Whether files are the channels or planes of one image, where their names leave that open."""

import itertools
from contextlib import suppress
from pathlib import Path

import numpy as np

from icvit.errors import UserError
from icvit.packing.listings.patterns import Reading
from icvit.packing.options import Options
from icvit.packing.origins import File, blaming
from icvit.packing.reader import Header, Window, open_images
from icvit.packing.readers import ome_sets

FEWEST_PAIRS, MOST_PAIRS = 4, 32
SMALLEST_SIDE, LARGEST_WINDOW = 4, 256
STANDARD_ERRORS = 5  # by which pairs must be more alike than other files are
CONTRAST, APART = 1.3, 3  # between two channels' brightness: their ratio, and their gap over their own ranges
BLOCK, NEARER = 3, 0.45  # a side in pixels, and how much nearer than other images two planes of one field are
FLATTENED = Options(reduce={"Z": "max", "T": "max"}, as_stored=True)


def seem_channels(folder: Path, reading: Reading) -> bool:
    """Colour files seldom are, and nor are files of different sizes in different folders."""
    if in_ome_set(folder / reading.images[0][0]):  # whose description joins its channels
        return False
    if reading.names == "state":
        return True
    try:
        headers = [_header(folder / file) for file in reading.images[0][:3]]
        if reading.names == "on a map":
            return all(header and header.placement.transform for header in headers)
        grey = all(header and len(header.channels) == 1 for header in headers)
        if not grey or (reading.pattern != "suffix" and len(set(map(_size, headers))) > 1):
            return False
        pairs = [(folder / files[0], folder / files[1]) for files in reading.images[:MOST_PAIRS]]
        if reading.names == "hint":
            return _differ_in_brightness(pairs) or (
                len(reading.images) >= 2 * len(reading.images[0]) and _show_the_same_things(pairs, by_size=False)
            )
        return reading.names == "suggest" or _show_the_same_things(pairs)
    except UserError:  # it is reported later, with the other unreadable files
        return reading.pattern in ("suffix", "stain")


def seem_planes(folder: Path, stacks: list[list[str]]) -> bool:
    """Neighbouring planes are far more alike than those of two stacks. Images that are only numbered are not."""
    others = (other[len(other) // 2] for other in [*stacks[1:], stacks[0]])
    each = ([(*pair, other) for pair in itertools.pairwise(stack)] for stack, other in zip(stacks, others, strict=True))
    triples = itertools.islice(filter(None, itertools.chain(*itertools.zip_longest(*each))), MOST_PAIRS)
    try:
        distances = [[_distance(folder / first, folder / path) for path in rest] for first, *rest in triples]
    except UserError:  # it is reported later, with the other unreadable files
        return False
    near, far = np.median(distances, axis=0)
    return bool(near < NEARER * far)


def _distance(first: Path, second: Path) -> float:
    """One less their correlation, over blocks of pixels that even out the noise."""
    size = _size(_header(first))
    if size != _size(_header(second)) or min(size) < 2 * BLOCK:
        return 1
    planes = np.stack([_centre(first), _centre(second)])
    rows, columns = (side // BLOCK for side in planes.shape[1:])
    blocks = planes[:, : rows * BLOCK, : columns * BLOCK].reshape(2, rows, BLOCK, columns, BLOCK).mean(axis=(2, 4))
    return round(1 - np.corrcoef(blocks.reshape(2, -1))[0, 1], 6) if blocks.std(axis=(1, 2)).all() else 1


def in_ome_set(path: Path) -> bool:
    with suppress(UserError), blaming(path):  # it is reported later, with the other unreadable files
        return path.is_file() and ome_sets.metadata_of(path) is not None
    return False


def _differ_in_brightness(pairs: list[tuple[Path, Path]]) -> bool:
    """Each channel has its own level in every image, as the fields or cells of a well do not."""
    if len(pairs) < 2 or not all(_header(path) for pair in pairs for path in pair):
        return False
    dim, bright = sorted((np.array([_centre(pair[side]).mean() for pair in pairs]) for side in (0, 1)), key=np.mean)
    return bright.min() > max(CONTRAST * dim.max(), dim.max() + APART * max(np.ptp(dim), np.ptp(bright)))


def _show_the_same_things(pairs: list[tuple[Path, Path]], by_size: bool = True) -> bool:
    """The channels of an image share its size and its objects. Images of two classes share no more than any others."""
    sizes = [(_size(_header(first)), _size(_header(second))) for first, second in pairs]
    if len(pairs) < FEWEST_PAIRS or any(first != second or min(first) < SMALLEST_SIDE for first, second in sizes):
        return False
    if len(set(sizes)) > 1:
        return by_size
    first, second = (np.stack([_centre(pair[side]) for pair in pairs]) for side in (0, 1))
    if (first == second).all():  # copies
        return False
    return _correlate(first, second) or _correlate(_edges(first), _edges(second))


def _edges(planes: np.ndarray) -> np.ndarray:
    """Where the objects are, whether bright or dark."""
    return np.hypot(*np.gradient(planes, axis=(1, 2)))


def _correlate(first: np.ndarray, second: np.ndarray) -> bool:
    correlations = _standardized(first) @ _standardized(second).T
    paired = np.eye(len(first), dtype=bool)
    error = correlations[~paired].std() / np.sqrt(len(first))
    return bool(abs(correlations[paired].mean()) > STANDARD_ERRORS * error)


def _header(path: Path) -> Header | None:
    with open_images([File(str(path))], FLATTENED) as images:
        return images[0].header if len(images) == 1 and not images[0].header.planes else None


def _size(header: Header | None) -> tuple[int, int]:
    return (header.height, header.width) if header else (0, 0)


def _centre(path: Path) -> np.ndarray:
    with open_images([File(str(path))], FLATTENED) as (image,):
        full = _size(image.header)
        height, width = (min(length, LARGEST_WINDOW) for length in full)
        pixels = image.read({}, Window((full[0] - height) // 2, (full[1] - width) // 2, height, width))
    return np.nan_to_num(pixels[0].astype(np.float64), posinf=0, neginf=0)


def _standardized(planes: np.ndarray) -> np.ndarray:
    """(n, pixels) of unit length, without what all have in common, such as a cell in the middle."""
    planes = planes.reshape(len(planes), -1)
    for axis in (1, 0):
        planes = planes - planes.mean(axis=axis, keepdims=True)
        planes /= np.linalg.norm(planes, axis=1, keepdims=True).clip(min=1e-9)
    return planes
