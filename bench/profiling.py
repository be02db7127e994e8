"""Where the time of a step goes: by kernel on a GPU, and by operation on a CPU."""

import tempfile

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

import icvit
from bench import embedding, finetuning, pretraining
from bench.harness import DEVICE, ON_GPU, REHEARSING, Result
from bench.inputs import camera_like, images_and_shards
from icvit.commands.train import open_run
from icvit.data.loader import stream
from icvit.training.trainer import make_trainer

WARMUP_CALLS, CALLS, SHOWN = 2, 1 if REHEARSING else 3, 30
TIMES_KERNELS = ON_GPU and not REHEARSING


def profiled(title, work):
    """`work` ends by waiting for the device."""
    for _ in range(WARMUP_CALLS):
        work()
    with profile(activities=None if TIMES_KERNELS else [torch.profiler.ProfilerActivity.CPU]) as profiler:
        for _ in range(CALLS):
            work()
    events = [event for event in profiler.key_averages() if (event.device_type == DeviceType.CUDA) == TIMES_KERNELS]
    times = {event: event.self_device_time_total if TIMES_KERNELS else event.self_cpu_time_total for event in events}
    rows = {"all": {"ms": sum(times.values()) / CALLS / 1e3, "calls": sum(event.count for event in events) / CALLS}}
    for place, event in enumerate(sorted(events, key=times.get, reverse=True)[:SHOWN], start=1):
        rows[f"{place}. {event.key[:100]}"] = {"ms": times[event] / CALLS / 1e3, "calls": event.count / CALLS}
    return Result(f"Profile of {title}", rows)


def training(title, command, settings, data):
    with tempfile.TemporaryDirectory() as out:
        request = open_run(command, *settings, data=data, out=out)
    job = request.build(DEVICE)
    trainer, (batch,) = make_trainer(job, DEVICE), stream(job.batches, [0], 0, DEVICE)
    result = profiled(title, lambda: trainer(batch, 1)["loss"].item())
    assert not ON_GPU or (trainer.compiled and trainer.graphs), "The step fell back to a slower form."
    return result


def pretraining_step(folder):
    case = pretraining.LARGE
    settings = case.settings("loss.targets=sinkhorn", "optimizer.kind=muon")
    return training(f"a pretraining step: {case}", "pretrain", settings, case.inputs(folder)[1])


def finetuning_step(folder):
    _, data = images_and_shards(folder, finetuning.BATCH_SIZE + 2, (8, 224, 224))
    return training("a DC-ViT's step", "finetune", ["dcvit", *finetuning.SETTINGS], data)


def embedding_batch(folder):
    shape = (embedding.CHANNELS, 224, 224)
    run = icvit.pretrain(*embedding.UNTRAINED, data=images_and_shards(folder, 2, shape)[1], out=folder / "run")
    model, images = icvit.load(run, f"compile={ON_GPU}").to(DEVICE), [camera_like(shape, 0)] * embedding.PEER_BATCH
    return profiled(f"embedding {len(images)} images", lambda: model.embed(images))


def _then_free_the_gpu(benchmark):
    def run(folder):
        result = benchmark(folder)
        torch.cuda.empty_cache()
        return result

    return run


BENCHMARKS = {
    "profile-pretrain": _then_free_the_gpu(pretraining_step),
    "profile-finetune": _then_free_the_gpu(finetuning_step),
    "profile-embed": _then_free_the_gpu(embedding_batch),
}
