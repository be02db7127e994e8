"""Embedding with a ViT-S/14 and with stock ResNets, beside the plain loops of their libraries on the same weights.

Each contender embeds a small and a large set. The difference gives its steady speed, and the rest is start-up.
"""

import numpy as np

from bench.harness import ICVIT, ON_GPU, REHEARSING, Contender, Result, compare, race, script
from bench.inputs import images_and_shards, write_images
from icvit.commands.export import export
from icvit.commands.shards import shards
from icvit.commands.train import pretrain
from icvit.models.config import ViTConfig

CHANNELS = 4
COUNTS, PEER_BATCH = ((2, 6), 2) if REHEARSING else ((256, 16384), 64) if ON_GPU else ((10, 210), 4)
STOCK = {("timm", "ResNet-18", 64): 10_000, ("transformers", "ResNet-50", 224): 500}  # images of the large set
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
    rows = steady_rates(commands, inputs, COUNTS)
    return Result(
        f"Embedding: ViT-S/14 on {COUNTS[0]} and {COUNTS[1]:,} images of {CHANNELS} x 224 x 224",
        compare(rows, ["transformers"], CHANNELS * ViTConfig().flop(257)),
        f"{2 if ON_GPU else 1.3} times transformers at equal precision",
    )


def embed_stock(folder):
    import timm
    import transformers

    timm.models._hub.save_for_hf(timm.create_model("resnet18"), folder / "timm", safe_serialization=True)
    transformers.ResNetModel(transformers.ResNetConfig()).save_pretrained(folder / "transformers")
    rows = {}
    for (library, model, side), count in STOCK.items():
        counts = (2, 6) if REHEARSING else (64, count * (64 if ON_GPU else 1))
        inputs = [photographs(folder / f"{library}-{side}-{count}", count, side) for count in counts]
        found = steady_rates(stock_commands(library, folder / library), inputs, counts)
        found["icvit embed"]["speed_ratio"] = found["icvit embed"]["images_per_s"] / found[library]["images_per_s"]
        rows |= {f"{model}, {side} px: {name}": row for name, row in found.items()}
    return Result("Embedding RGB images with stock models", rows, "as fast as their libraries' plain loop")


def stock_commands(library, weights):
    return {
        library: lambda images, _, out: script("library_embed", library, weights, images, out, 64),
        "icvit embed": lambda _, data, out: [*ICVIT, "embed", "--weights", weights, "--data", data, "--out", out],
    }


def photographs(folder, count, side):
    write_images(folder / "images", count, (3, side, side), write=lambda path, x: np.save(path, (x >> 3).astype("u1")))
    return str(folder / "images"), shards(folder / "images", folder / "shards", axes="CYX").address


def steady_rates(commands, inputs, counts):
    """`commands` make a contender's words from the images, the shards and a file to write."""
    pairs = {
        name: [Contender(words(*given, f"{given[1]}-{number}.parquet")) for given in inputs]
        for number, (name, words) in enumerate(commands.items())
    }
    for size in range(len(counts)):
        race([pair[size] for pair in pairs.values()])
    rows = {}
    for name, (small, large) in pairs.items():
        rate = (counts[1] - counts[0]) / (large.seconds - small.seconds)
        rows[name] = {"images_per_s": rate, "start_seconds": small.seconds - counts[0] / rate, "peak_gb": large.peak_gb}
    return rows


BENCHMARKS = {"embed": embed, "embed-stock": embed_stock}
