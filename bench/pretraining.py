"""DINOv2 on a ViT-S with 2 global and 8 local crops and 65,536 prototypes, beside the same from lightly and timm.

lightly has no Sinkhorn-Knopp for these losses, so the equal work is the paper's: centering and AdamW.
"""

from typing import NamedTuple

from bench.harness import (
    ICVIT,
    ON_GPU,
    REHEARSING,
    Contender,
    Result,
    peer_python,
    race,
    race_training,
    script,
    through_api,
)
from bench.inputs import images_and_shards
from icvit import config as configs
from icvit.methods.dino.config import PretrainConfig

CPU_TARGET = "1.5 times the peer, or 0.7 of the matrix rate; 0.6 of its memory"


class Case(NamedTuple):
    channels: int
    size: int
    local_size: int
    patch_size: int
    batch_size: int
    steps: int
    log_every: int

    def __str__(self):
        return f"ViT-S/{self.patch_size} on {self.channels} x {self.size} x {self.size}, batch {self.batch_size}"

    def settings(self, *more):
        """Compiled where any run of real length is."""
        return [
            *("dinov2-paper", f"vit-s{self.patch_size}", "drop_path=0.1", f"compile={ON_GPU}", "eval_every=0"),
            *(f"model.image_size={self.size}", f"crops.local_size={self.local_size}"),
            *(f"{key}={getattr(self, key)}" for key in ("batch_size", "steps", "log_every")),
            *more,
        ]

    def inputs(self, folder):
        return images_and_shards(folder, 4 * self.batch_size, (self.channels, self.size, self.size))

    def flop(self):
        return configs.load(PretrainConfig, self.settings()).flop_per_image(1)

    def command(self, data, run, *more):
        words = [*ICVIT, "pretrain", *self.settings(*more), "--data", data, "--out", run]
        return Contender(words, run / "metrics.jsonl")

    def peer(self, images, folder, mode, reach):
        metrics = folder / f"peer-{mode}.jsonl"
        words = script("lightly_dinov2", images, metrics, mode, reach, *self[1:], python=peer_python("lightly"))
        return Contender(words, metrics, peer=True)


# A GPU's runs are long enough that the batches which the peer's workers have made ahead count for little.
LARGE = Case(8, 224, 96, 16, 256, 100, 20) if ON_GPU else Case(8, 224, 96, 16, 16, 7, 1)
SMALL = Case(18, 32, 16, 8, 512, 100, 20) if ON_GPU else Case(18, 32, 16, 8, 64, 9, 1)
if REHEARSING:
    LARGE, SMALL = Case(2, 64, 32, 16, 2, 4, 1), Case(2, 32, 16, 8, 2, 4, 1)


def end_to_end(folder, case, gpu_target):
    images, data = case.inputs(folder)
    contenders = {"icvit pretrain": case.command(data, folder / "cli")}
    contenders |= {f"lightly, {mode}": case.peer(images, folder, mode, "all") for mode in ("compiled", "eager")}
    if case is SMALL:  # a fourth large one would not fit in a laptop's memory
        words = through_api("pretrain", *case.settings(), data=data, out=str(folder / "api"))
        contenders["icvit.pretrain()"] = Contender(words, folder / "api" / "metrics.jsonl")
    rows = race_training(contenders, case.batch_size, case.flop())
    return Result(f"Pretraining end to end: {case}", rows, gpu_target if ON_GPU else CPU_TARGET)


def step_alone(folder):
    case = LARGE._replace(steps=30, log_every=5) if ON_GPU else LARGE
    images, data = case.inputs(folder)
    contenders = {"lightly": case.peer(images, folder, "compiled" if ON_GPU else "eager", "step")}
    variants = {
        "icvit": [],
        "icvit, Sinkhorn and Muon": ["loss.targets=sinkhorn", "optimizer.kind=muon"],
    }
    variants[f"icvit, compile={not ON_GPU}"] = [f"compile={not ON_GPU}"]
    for number, (name, more) in enumerate(variants.items()):
        metrics = folder / f"{number}.jsonl"
        contenders[name] = Contender(script("icvit_step", data, metrics, *case.settings(*more)), metrics)
    return Result(f"The pretraining step alone: {case}", race_training(contenders, case.batch_size, case.flop()))


def restart(folder):
    """The same command twice, the first time with an empty compile cache."""
    case, rows = LARGE._replace(steps=1, log_every=1), {}
    _, data = case.inputs(folder)
    for name in ("cold", "warm"):
        contender = case.command(data, folder / name, "compile=true")
        contender.words = ["env", f"TORCHINDUCTOR_CACHE_DIR={folder / 'cache'}", *contender.words]
        race([contender])
        rows[f"{name} cache"] = {"first_step_seconds": contender.marks[0]}
    return Result(f"From the command to the end of its first step: {case}", rows, "30 s with a warm cache")


BENCHMARKS = {
    "pretrain-224": lambda folder: end_to_end(
        folder, LARGE, "2 times the peer and 2,500 images/s, data wait under 0.05; half its memory"
    ),
    "pretrain-32": lambda folder: end_to_end(folder, SMALL, "3 times the peer"),
    "pretrain-step": step_alone,
    "restart": restart,
}
