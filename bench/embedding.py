"""Embedding 4 x 224 x 224 images with a ViT-S/14, beside transformers' Dinov2Model with the same weights.

Each contender embeds a small and a large set. The difference gives its steady speed, and the rest is start-up.
"""

from bench.harness import ICVIT, ON_GPU, REHEARSING, Contender, Result, compare, race, script
from bench.inputs import images_and_shards
from icvit.commands.export import export
from icvit.commands.train import pretrain
from icvit.models.config import ViTConfig

CHANNELS = 4
COUNTS, PEER_BATCH = ((2, 6), 2) if REHEARSING else ((256, 16384), 64) if ON_GPU else ((10, 210), 4)
UNTRAINED = ["vit-s14", "model.layerscale=1", "data.normalize=per-image", "steps=0", "eval_every=0"]


def embed(folder):
    inputs = [images_and_shards(folder / str(count), count, (CHANNELS, 224, 224)) for count in COUNTS]
    run, ours, theirs = pretrain(*UNTRAINED, data=inputs[0][1], out=folder / "run"), folder / "ours", folder / "theirs"
    export(run, out=ours)
    export(run, out=theirs, format="transformers")
    commands = {
        "transformers": lambda images, _, out: script("transformers_embed", theirs, images, out, "mixed", PEER_BATCH),
        "transformers, half weights": lambda images, _, out: script(
            "transformers_embed", theirs, images, out, "half", PEER_BATCH
        ),
        "icvit embed": lambda _, data, out: [*ICVIT, "embed", "--weights", ours, "--data", data, "--out", out],
        "icvit.load().embed()": lambda images, _, out: script("icvit_embed", ours, images, out),
    }
    pairs = {
        name: [Contender(words(*given, f"{given[1]}-{number}.parquet"), peer=number < 2) for given in inputs]
        for number, (name, words) in enumerate(commands.items())
    }
    for size in range(len(COUNTS)):
        race([pair[size] for pair in pairs.values()])
    rows = {}
    for name, (small, large) in pairs.items():
        rate = (COUNTS[1] - COUNTS[0]) / (large.seconds - small.seconds)
        rows[name] = {"images_per_s": rate, "start_seconds": small.seconds - COUNTS[0] / rate, "peak_gb": large.peak_gb}
    return Result(
        f"Embedding: ViT-S/14 on {COUNTS[0]} and {COUNTS[1]:,} images of {CHANNELS} x 224 x 224",
        compare(rows, ["transformers"], CHANNELS * ViTConfig().flop(257)),
        f"{2 if ON_GPU else 1.3} times transformers at equal precision",
    )


BENCHMARKS = {"embed": embed}
