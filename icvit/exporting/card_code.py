"""The code in a model card: icvit's preprocessing and features, for people who have NumPy and not icvit."""

from icvit.data.scaling import CENTRE, HOT_ROWS, INFLATED_STD, LEAST_CONTRAST, ROUNDING, TOWERING
from icvit.models.levels import HIGHEST_FREQUENCY
from icvit.weights.description import Description
from icvit.weights.sidecar import SIDECAR

PER_IMAGE = 'stats="per-image"'
BY_DATASET = f"""\
source = json.loads(pathlib.Path(FOLDER, "{SIDECAR}").read_bytes())["description"]["sources"][0]
pixels[pixels == source.get("nodata")] = numpy.nan
statistics = [[c["mean"], c["std"], c["min"], c["max"]] for c in source["channels"]]
mean, std, least, most = numpy.array(statistics).T[..., None, None]"""
BY_OWN = "mean, std = numpy.nanmean(pixels, {axes}, keepdims=True), numpy.nanstd(pixels, {axes}, keepdims=True)"
EQUAL_EXPOSURE = """\
own = numpy.sqrt(numpy.nanmean(pixels**2, (2, 3), keepdims=True))
pixels *= numpy.hypot(mean, std) / numpy.where(own > 0, own, 1)"""
Z_SCORES = "images = numpy.nan_to_num((pixels - mean) / numpy.where(std > 0, std, 1)).astype(numpy.float32)"
LEVELS = f"""\
# Clip hot pixels and, in planes that have negative values, cold ones.
for sign in (1, -1):
    values = sign * pixels
    peaks = numpy.fmax.reduce(values, axis=3, keepdims=True)
    darkest = numpy.fmin.reduce(peaks, axis=2, keepdims=True)
    peaks = numpy.fmax(peaks, darkest)
    runs = numpy.lib.stride_tricks.sliding_window_view(peaks, min({HOT_ROWS}, height), axis=2).min(axis=4)
    pairs = numpy.minimum(values[..., 1:], values[..., :-1])
    pairs = numpy.fmax.reduce(pairs, axis=(2, 3), keepdims=True, initial=-numpy.inf)
    joined = numpy.fmax(runs.max(axis=2, keepdims=True), pairs)
    scattered = numpy.sort(peaks, axis=2)[:, :, -({HOT_ROWS} + height // 32) :][:, :, :1]
    top = numpy.where((joined > 0) & (scattered > {TOWERING} * joined), joined, numpy.fmax(joined, scattered))
    hot = (values > 2 * top - darkest) & ((sign > 0) | (peaks > 0).any(axis=2, keepdims=True))
    pixels = numpy.where(hot, sign * numpy.where(values > {TOWERING} * abs(top), darkest, 2 * top - darkest), pixels)

# Bring each plane to a normal contrast.
own, spread = numpy.nanmean(pixels, (2, 3), keepdims=True), numpy.nanstd(pixels, (2, 3), keepdims=True)
divisor = numpy.minimum(numpy.sqrt(spread * numpy.hypot(own, spread)), spread / {LEAST_CONTRAST})
images = (pixels - own) / numpy.where(spread > {ROUNDING} * abs(own), divisor, numpy.inf)
images = numpy.nan_to_num(images).astype(numpy.float32)

# Its levels: the means of the plane and of its centre, their ratio, and its deviation.
inflated = (least >= 0) & (most > 3 * std) & (std**2 > mean * most / 2)  # by hot pixels
shrink = numpy.where(inflated, numpy.maximum(std / {INFLATED_STD}, 1), 1)
mean, std = mean / shrink, std / shrink
usual = numpy.clip(mean, -3 * std, 3 * std)
unit = numpy.maximum(numpy.hypot(usual, std) / 100, numpy.minimum(-least / 10, std))
unit = numpy.where(std > 0, unit, numpy.inf)
y, x = ((side - max(1, side // {CENTRE})) // 2 for side in (height, width))
centre = numpy.nanmean(pixels[..., y : height - y, x : width - x], (2, 3), keepdims=True)
centre = numpy.where(numpy.isnan(centre), own, centre)
whole, centre = numpy.arcsinh((numpy.stack([own, centre]) - mean + usual) / unit) - numpy.arcsinh(usual / unit)
levels = [whole, centre, centre - whole, numpy.arcsinh(spread / unit) - numpy.arcsinh(std / unit)]
levels = numpy.nan_to_num(numpy.concatenate(levels, axis=2)[..., 0]).astype(numpy.float32)"""
RESIZE = """\
if (height, width, {whole}) != ({size}, {size}, {size}):
    from PIL import Image

    rows, columns = (max(1, {size} * side // {whole}) for side in (height, width))
    y, x = (round((side - {size}) / 2) for side in (rows, columns))
    resized = (Image.fromarray(plane).resize((columns, rows), Image.BICUBIC) for image in images for plane in image)
    images = numpy.stack([plane.crop((x, y, x + {size}, y + {size})) for plane in resized])
    images = images.reshape(len(raw), -1, {size}, {size})"""
WINDOWS = 'assert (height, width) == ({size}, {size}), "Cut the images into windows of this size."'
FEATURES = """\
outputs = numpy.array(tokens.tolist())
parts = [outputs[:, 0], outputs[:, {leading} :].mean(axis=1)]"""
LEVEL_FEATURES = f"""\
given, column = levels.reshape(len(outputs), -1), numpy.arange(outputs.shape[2])
pair, count = column // 2, given.shape[1]
frequency = (pair // count + 1) * {HIGHEST_FREQUENCY} / numpy.ceil(len(column) / 2 / count)
parts.append(2**0.5 * numpy.sin(given[:, pair % count] * frequency + column % 2 * numpy.pi / 2))"""
JOIN = "features = numpy.hstack(parts).reshape(len(raw), -1)  # as in `icvit embed`"


def card_code(description: Description, library: str, usage: str) -> str:
    """`usage` runs the model in that `library`: on `planes`, or on `images` if it is finetuned."""
    if library == "icvit":
        code = usage.format(choice=f"source={description.sources[0].name!r}" if description.sources else PER_IMAGE)
        return code + ("\npredictions = model.predict(raw)" if description.finetuned else "")
    vit, normalize = description.backbone, description.normalize
    own = BY_OWN.format(axes=(2, 3) if normalize == "per-image" else (0, 2, 3))
    span = description.sources[0].span if description.sources else None
    whole = span or f"{'max' if description.fit == 'pad' else 'min'}(height, width)"
    lines = [
        "import json, numpy, pathlib\n",
        "pixels, (height, width) = raw.astype(float), raw.shape[2:]",
        *([BY_DATASET] if description.sources else []),
        *([own] if normalize == "per-image" or not description.sources else []),
        *([EQUAL_EXPOSURE] if normalize == "exposure" else []),
        f"\n{LEVELS}\n" if normalize == "levels" else Z_SCORES,
        (WINDOWS if description.target().per_pixel else RESIZE).format(size=vit.image_size, whole=whole),
    ]
    if description.finetuned:
        return "\n".join([*lines, "", usage])
    planes = f"planes = images.reshape(-1, {vit.in_channels}, {vit.image_size}, {vit.image_size})"
    features = [FEATURES.format(leading=1 + vit.registers), *([LEVEL_FEATURES] if normalize == "levels" else []), JOIN]
    return "\n".join([*lines, planes, "", usage, "", *features])
