"""DINO or DINOv2 from lightly and timm on a ViT of `tiny`'s size, with icvit's single channels and scaling.

python -m bench.contenders.lightly_small SHARDS OUT [key=value ...] saves its teacher for `icvit eval`.
"""

import copy
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
from lightly.models.modules import DINOProjectionHead, MaskedVisionTransformerTIMM
from lightly.models.utils import get_weight_decay_parameters, random_block_mask, update_momentum
from lightly.utils.scheduler import CosineWarmupScheduler, cosine_schedule
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.transforms import v2

from icvit import hardware
from icvit.data.scaling import standardize
from icvit.data.shards import Source
from icvit.models.config import ViTConfig
from icvit.weights.description import Description, TrainedSource
from icvit.weights.foreign.timm import to_our_names
from icvit.weights.store import Weights

VIT = ViTConfig(width=128, depth=4, heads=4, patch_size=8, image_size=64)
PROTOTYPES = 1024


@dataclass
class Recipe:
    objective: str = "dino"
    steps: int = 600
    batch_size: int = 32
    lr: float = 1e-3
    local_count: int = 2
    size: int = VIT.image_size  # of a global crop
    least_area: float = 0.4  # likewise
    most_area: float = 1.0
    aspect: float = 4 / 3  # the greatest, of any crop
    jitter: float = 0.4  # of contrast and level
    seed: int = 0


class Planes(Dataset):
    def __init__(self, sources, recipe):
        self.rows = [(s, row["shard"], row["slot"]) for s in sources for row in s.table("train").to_pylist()]
        self.jitter, ratio = recipe.jitter, (1 / recipe.aspect, recipe.aspect)
        whole = v2.RandomResizedCrop(recipe.size, (recipe.least_area, recipe.most_area), ratio)
        self.crops = [whole] * 2 + [v2.RandomResizedCrop(VIT.image_size // 2, (0.15, 0.5), ratio)] * recipe.local_count

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        source, shard, slot = self.rows[number]
        channel = np.random.randint(len(source.channel_names))
        plane = source.read_valid(shard, slot, [channel])
        standardize(plane, [source.manifest.channels[channel]], "levels")
        return [self.jittered(crop(torch.from_numpy(plane))) for crop in self.crops]

    def jittered(self, view):
        """lightly's own jitter is for 8-bit colours. This one is like icvit's."""
        view = (view.mT if np.random.rand() < 0.5 else view).rot90(np.random.randint(4), (1, 2))
        contrast, shift = np.random.uniform(-self.jitter, self.jitter, 2) * (np.random.rand() < 0.8)
        return view + (view - view.mean()) * contrast + shift


def network():
    vit = VisionTransformer(
        VIT.image_size,
        VIT.patch_size,
        1,
        0,
        embed_dim=VIT.width,
        depth=VIT.depth,
        num_heads=VIT.heads,
        dynamic_img_size=True,
    )
    head = DINOProjectionHead(VIT.width, 512, 128, PROTOTYPES, norm_last_layer=False)
    head.last_layer.weight = head.last_layer.weight.detach()  # or weight norm cannot be copied
    return nn.ModuleDict({"backbone": MaskedVisionTransformerTIMM(vit, pos_embed_initialization="skip"), "head": head})


class Distillation(nn.Module):
    def __init__(self, masks):
        super().__init__()
        self.masks, self.student = masks, network()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.cls_loss, self.patch_loss, self.koleo = DINOLoss(PROTOTYPES), IBOTPatchLoss(PROTOTYPES), KoLeoLoss()

    def forward(self, views):
        student, teacher, whole = self.student, self.teacher, torch.cat(views[:2])
        side = whole.shape[-1] // VIT.patch_size
        blocks = random_block_mask((len(whole), side, side)).to(whole.device) if self.masks else None
        hidden = nn.functional.pad(blocks.flatten(1), (1, 0)) if self.masks else None  # cls is never masked
        with torch.no_grad():
            seen = teacher.backbone.encode(whole)
        tokens = student.backbone.encode(whole, mask=hidden)
        cls = student.head(torch.cat([tokens[:, 0], student.backbone.encode(torch.cat(views[2:]))[:, 0]]))
        loss = self.cls_loss(teacher.head(seen[:, 0]).chunk(2), cls.chunk(len(views)), teacher_temp=0.03)
        if self.masks:
            loss += self.patch_loss(teacher.head(seen[hidden]), student.head(tokens[hidden]), blocks, teacher_temp=0.03)
            loss += 0.1 * sum(map(self.koleo, tokens[:, 0].chunk(2)))
        return loss


def main(shards, out, recipe):
    torch.manual_seed(recipe.seed)
    np.random.seed(recipe.seed)
    device, steps = hardware.pick_device(), recipe.steps
    sources = [Source(str(folder)) for folder in sorted(Path(shards).iterdir())]
    planes, model = Planes(sources, recipe), Distillation(recipe.objective == "dinov2").to(device)
    sampler = RandomSampler(planes, num_samples=steps * recipe.batch_size)
    decayed, others = get_weight_decay_parameters([model.student])
    groups = [{"params": decayed, "weight_decay": 0.05}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, recipe.lr, fused=True)
    schedule = CosineWarmupScheduler(optimizer, steps // 10, steps)
    loader = DataLoader(planes, recipe.batch_size, sampler=sampler, num_workers=hardware.pick_workers(None, device))
    for step, views in enumerate(loader):
        with hardware.autocast(device, hardware.pick_precision("auto", device)):
            loss = model([view.to(device) for view in views])
        loss.backward()
        nn.utils.clip_grad_norm_(model.student.parameters(), 3.0, foreach=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        update_momentum(model.student, model.teacher, cosine_schedule(step, steps, max(0.95, 1 - 60 / steps), 1))
    tensors = to_our_names(model.teacher.backbone.vit.cpu().state_dict(), VIT)
    Weights(out, Description(VIT, "levels", list(map(TrainedSource.of, sources))), tensors).save(Path(out))


if __name__ == "__main__":
    pairs = (word.split("=") for word in sys.argv[3:])
    main(*sys.argv[1:3], Recipe(**{key: type(getattr(Recipe, key))(value) for key, value in pairs}))
