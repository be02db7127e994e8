"""`icvit finetune` of a ViT-S/16 at 224 px, as an MC-ViT and a DC-ViT, beside a plain joint-attention ViT.

Channel sampling, masking and drop path are off on both sides.
"""

from functools import partial

from bench.harness import ICVIT, ON_GPU, REHEARSING, Contender, Result, race_training, script, through_api
from bench.inputs import images_and_shards
from icvit import config as configs
from icvit.methods.supervised.config import FinetuneConfig

BATCH_SIZE, STEPS, LOG_EVERY = (1, 3, 1) if REHEARSING else (32, 50, 10) if ON_GPU else (2, 7, 1)
SETTINGS = [
    *("vit-s16", "sampling.kind=none", "drop_path=0", "optimizer.kind=adamw", "keep=last", "eval_every=0"),
    *(f"batch_size={BATCH_SIZE}", f"steps={STEPS}", f"log_every={LOG_EVERY}", f"compile={ON_GPU}"),
]


def finetune(channels, folder):
    _, data = images_and_shards(folder, 4 * BATCH_SIZE, (channels, 224, 224))
    peer, joint, decoupled = folder / "peer.jsonl", folder / "mc", folder / "dc"
    contenders = {
        "joint ViT": Contender(script("joint_vit", peer, channels, BATCH_SIZE, STEPS, LOG_EVERY), peer, peer=True),
        "MC-ViT, icvit finetune": Contender(
            [*ICVIT, "finetune", *SETTINGS, "--data", data, "--out", joint], joint / "metrics.jsonl"
        ),
        "DC-ViT, icvit.finetune()": Contender(
            through_api("finetune", "dcvit", *SETTINGS, data=data, out=str(decoupled)), decoupled / "metrics.jsonl"
        ),
    }
    flop = {
        name: configs.load(FinetuneConfig, [*SETTINGS, f"encoder.dsa={'DC' in name}"]).flop_per_image(channels)
        for name in contenders
    }
    return Result(
        f"Finetuning: ViT-S/16 on {channels} x 224 x 224, batch {BATCH_SIZE}",
        race_training(contenders, BATCH_SIZE, flop),
        "MC-ViT 2 times the peer, DC-ViT 3 times" if ON_GPU and channels == 8 else "",
    )


BENCHMARKS = {f"finetune-{channels}": partial(finetune, channels) for channels in (3, 8)}
