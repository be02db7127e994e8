import copy
import math

import numpy as np
import pytest
import textbook
import torch
from support import BASICS, MICRO, MODEL

from icvit import config as configs
from icvit.commands.train import open_run
from icvit.data.augment.views import render
from icvit.methods import rank
from icvit.methods.dino import collapse
from icvit.methods.dino.config import PretrainConfig
from icvit.methods.dino.method import Dino
from icvit.methods.dino.objective import DinoObjective
from icvit.models.vit import ViT
from icvit.training.trainer import Trainer

CPU = torch.device("cpu")
STEP, STEPS = 25, 100


def build(sources, *settings, compiled=False):
    """A trainer in mid-training, where teacher, student and centres all differ, and its batches."""
    config = configs.load(PretrainConfig, [*MICRO, f"steps={STEPS}", "drop_path=0.3", *settings])
    config.model.in_channels = 3 if config.channels.mode == "fused" else 1
    config.resolve(0)
    torch.manual_seed(0)
    task = DinoObjective(config, ViT(config.model))
    for tensor in task.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)
    batches = Dino(config, sources, None, torch.device("cpu")).batches
    return config, Trainer(task, config, CPU, compiled), batches


def encode(weights, config, batch, views, size, kept=None, masks=None):
    """(B, V, T, D), one crop at a time, with dropped paths computed and then zeroed."""
    crops = render(batch.planes.double(), views, size).flatten(0, 1)
    tokens = []
    for index, crop in enumerate(crops):
        scales = kept and [
            (1, 1) if paths is None else [(index in branch) * len(crops) / len(branch) for branch in paths]
            for paths in kept
        ]
        mask = None if masks is None else masks.hidden[index]
        tokens.append(textbook.vit(textbook.under(weights, "backbone."), config.model, crop, mask, scales))
    return torch.stack(tokens).unflatten(0, (len(batch.planes), -1))


def plain_loss(student, teacher, centres, config, batch):
    """The total loss, and the mean teacher logits of each kind."""
    temperature = 0.04 + 0.03 * STEP / 29
    with torch.no_grad():
        seen = encode(teacher, config, batch, batch.global_views, 16)
    whole = encode(student, config, batch, batch.global_views, 16, batch.global_kept, batch.masks)
    cls = whole[:, :, 0]
    if config.crops.local_count:
        cls = torch.cat([cls, encode(student, config, batch, batch.local_views, 8, batch.local_kept)[:, :, 0]], dim=1)
    means = []

    def targets(tokens, head):
        logits = textbook.head(textbook.under(teacher, f"heads.{head}."), tokens)
        means.append(logits.mean(0))
        if config.loss.targets == "sinkhorn":
            return textbook.sinkhorn(logits / temperature)
        return ((logits - centres[len(means) - 1]) / temperature).softmax(-1)

    goal = targets(seen[:, :, 0].flatten(0, 1), "cls").unflatten(0, (-1, 2))
    logits = textbook.head(textbook.under(student, "heads.cls."), cls)
    pairs = [(g, v) for g in range(2) for v in range(cls.shape[1]) if g != v]
    loss = torch.stack([textbook.cross_entropy(goal[:, g], logits[:, v]) for g, v in pairs]).mean()
    if batch.masks:
        head, first = "cls" if config.head.shared else "patch", 1 + config.model.registers
        mask = batch.masks.hidden.repeat(1, (seen.shape[2] - first) // 16)
        goal = targets(seen.flatten(0, 1)[:, first:][mask], head)
        logits = textbook.head(textbook.under(student, f"heads.{head}."), whole.flatten(0, 1)[:, first:][mask])
        per_crop = textbook.cross_entropy(goal, logits).split(mask.sum(1).tolist())
        loss = loss + sum(values.mean() for values in per_crop if len(values)) / len(mask)
    groups = whole[:, :, 0].split(config.group_size)
    spread = sum(textbook.koleo(group[:, view]) for group in groups for view in range(2)) / len(groups)
    return loss + config.loss.koleo * spread, means


def plain_update(name, weight, gradient, config):
    """The first AdamW step, with the schedules at step 25 of 100."""
    rate = 1e-6 + (config.optimizer.lr - 1e-6) * (1 + math.cos(math.pi * 15 / 90)) / 2
    if name.startswith("backbone.blocks"):
        rate *= 0.9 ** (3 - int(name.split(".")[2]))
    elif name.startswith("backbone") and not name.startswith("backbone.norm"):
        rate *= 0.9**4 * (0.2 if "patch_embed" in name else 1)
    if name.endswith(("directions", "gain")) and config.head.freeze > 0.25:
        rate = 0
    exempt = name.endswith(("bias", "gamma")) or "norm" in name
    decay = 0 if exempt else 0.4 - 0.36 * (1 + math.cos(math.pi / 4)) / 2
    return weight * (1 - rate * decay) - rate * gradient / (gradient.abs() + 1e-8)


@pytest.mark.parametrize(
    "settings",
    [
        "dinov2",
        "dinov2 loss.targets=centering head.shared=false model.registers=2 model.layerscale=0.5 model.swiglu=true",
        "ibot loss.targets=centering optimizer.clip_each=tensor head.freeze=0.5 drop_path_uniform=false",
        "dino head.learn_gain=false crops.local_count=0 drop_path=0",
        "dinov2 channels.count=2",
        "ibot channels.mode=fused",
    ],
)
def test_a_whole_fast_step_matches_a_plain_float64_one(sources, settings):
    sources = sources[:1] if "fused" in settings else sources
    config, trainer, batches = build(
        sources, "precision=fp64", "optimizer.clip=0.5", "optimizer.kind=adamw", *settings.split()
    )
    before = copy.deepcopy(trainer.objective.state_dict())
    student, teacher = textbook.under(before, "student."), textbook.under(before, "teacher.")
    trained = [name for name, value in trainer.objective.student.named_parameters() if value.requires_grad]
    for name in trained:
        student[name].requires_grad_()
    loss, means = plain_loss(student, teacher, before["centres"], config, batches(STEP)[0])
    gradients = dict(zip(trained, torch.autograd.grad(loss, [student[name] for name in trained]), strict=True))

    logged = trainer(batches(STEP), STEP)

    def unit(name):
        if config.optimizer.clip_each == "tensor":
            return name
        return "backbone" if name.startswith("backbone") else name.split(".")[1]

    after, state = trainer.objective.state_dict(), trainer.optimizer.state()
    momentum = 1 - 0.008 * (1 + math.cos(math.pi / 4)) / 2
    torch.testing.assert_close(logged["loss"], loss.detach(), rtol=0, atol=1e-10)
    for name, gradient in gradients.items():
        norm = torch.cat([value.flatten() for other, value in gradients.items() if unit(other) == unit(name)]).norm()
        gradient = gradient * min(1, 0.5 / (norm + 1e-6))
        torch.testing.assert_close(state[f"exp_avg.student.{name}"] * 10, gradient, rtol=0, atol=1e-10)
        updated = plain_update(name, student[name].detach(), gradient, config)
        torch.testing.assert_close(after[f"student.{name}"], updated, rtol=0, atol=1e-9)
        average = momentum * teacher[name] + (1 - momentum) * updated
        torch.testing.assert_close(after[f"teacher.{name}"], average, rtol=0, atol=1e-9)
    if config.loss.targets == "centering":
        torch.testing.assert_close(after["centres"], 0.9 * before["centres"] + 0.1 * torch.stack(means))


@pytest.mark.parametrize("settings", ["loss.coding_rate=0.7", "dino", "channels.count=2"])
def test_simdino_is_its_formula(data, settings, tmp_path):
    words = [*MODEL, *BASICS, "method=simdino", "precision=fp64", "crops.local_count=3", "head.bottleneck=6", settings]
    method = open_run("pretrain", *words, data=data, out=tmp_path).build(CPU)
    objective, config, (batch,) = method.objective.double(), method.config, method.batches(1)
    weights = {name: tensor.add_(0.1 * torch.randn_like(tensor)) for name, tensor in objective.state_dict().items()}

    def unit_vectors(network, *crops):
        part = textbook.under(weights, f"{network}.")
        return textbook.projected(textbook.under(part, "heads.cls."), encode(part, config, batch, *crops))

    seen = unit_vectors("teacher", batch.global_views, 16)
    whole = unit_vectors("student", batch.global_views, 16, None, batch.masks)
    cls = torch.cat([whole[:, :, 0], unit_vectors("student", batch.local_views, 8)[:, :, 0]], dim=1)
    halves = [(seen[:, g, 0] - cls[:, v]).square().sum(-1) / 2 for g in range(2) for v in range(5) if g != v]
    expected = torch.stack(halves).mean()
    if batch.masks:
        errors = ((seen - whole).square().sum(-1) / 2).flatten(0, 1)[:, 1:]
        masks = batch.masks.hidden.repeat(1, errors.shape[1] // 16)
        expected += sum(crop[mask].mean() for crop, mask in zip(errors, masks, strict=True) if mask.any()) / len(masks)
    groups = [group[:, view] for group in cls.split(4) for view in range(2)]
    rate = np.mean([torch.logdet(torch.eye(6) + 6 / (4 * 0.5) * z.T @ z) / 2 for z in groups])
    expected -= config.loss.coding_rate * rate * (4 + 6) / (4 * 6)
    torch.testing.assert_close(objective(*objective.prepare([batch]))[0], expected)


def gradient_after_a_step(sources, *settings, **options):
    _, trainer, batches = build(sources, *settings, **options)
    logged = trainer(batches(STEP), STEP)
    state = trainer.optimizer.state()
    return logged["loss"], torch.cat(
        [state[name].flatten() for name in sorted(state) if name.startswith(("exp_avg.", "momentum."))]
    )


@pytest.mark.parametrize("targets", ["sinkhorn", "centering"])
def test_accumulation_changes_nothing(sources, targets):
    settings = ["precision=fp64", "group_size=2", f"loss.targets={targets}"]
    expected = gradient_after_a_step(sources, *settings)
    torch.testing.assert_close(gradient_after_a_step(sources, *settings, "accumulate=4"), expected, rtol=0, atol=1e-12)


@pytest.mark.slow
def test_the_compiled_step_matches_the_eager_one_and_never_recompiles(sources):
    settings = ["model.depth=2", "crops.local_count=0"]
    expected = gradient_after_a_step(sources, *settings)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch.testing.assert_close(gradient_after_a_step(sources, *settings, compiled=True), expected, rtol=1e-4, atol=1e-5)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    _, trainer, batches = build(sources, *settings, compiled=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in range(5):
            trainer(batches(step), step)


def test_a_step_that_is_not_finite_changes_nothing(sources):
    _, trainer, batches = build(sources, "loss.targets=centering")
    trainer.objective.teacher.load_state_dict(trainer.objective.student.state_dict())
    before, (batch,) = copy.deepcopy(trainer.objective.state_dict()), batches(STEP)
    logged = trainer([batch._replace(planes=batch.planes * np.nan)], STEP)
    assert logged["skipped"] and trainer.failures == 1
    torch.testing.assert_close(trainer.objective.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("features", "logits", "words"),
    [
        (torch.eye(16), torch.zeros(16, 24), "uniform collapse"),
        (torch.eye(16), 9 * torch.eye(24)[[0] * 16], "one prototype"),
        (torch.arange(16.0).outer(torch.ones(16)), 9 * torch.eye(16, 24), "dimensional collapse"),
        (torch.eye(16), 9 * torch.eye(16, 24), None),
    ],
)
def test_collapse_is_named_in_words(features, logits, words):
    signals = rank.measure(features) | collapse.measure(
        collapse.Targets(logits[:, None], torch.eye(24), torch.zeros(24))
    )
    verdict = collapse.diagnose(signals, 16)
    assert words in verdict if words else verdict is None
