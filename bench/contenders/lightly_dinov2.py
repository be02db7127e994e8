"""DINOv2 on a ViT-S from the modules of lightly and timm, with lightly's transforms on every core.

Its loader has the easier job: it maps one channel of an uncompressed array, and augments that in 8 bits.
"""

import copy
import itertools
import sys
from pathlib import Path

import numpy as np
import torch
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
from lightly.models.modules import DINOv2ProjectionHead, MaskedVisionTransformerTIMM
from lightly.models.utils import random_block_mask, update_drop_path_rate, update_momentum
from lightly.transforms.dino_transform import DINOTransform
from PIL import Image
from timm.models.vision_transformer import vit_small_patch16_224
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from bench.contenders import run_steps
from icvit import hardware


class Planes(Dataset):
    def __init__(self, folder, size, local_size):
        self.paths = sorted(Path(folder).rglob("*.npy"))
        colourless = {"cj_sat": 0, "cj_hue": 0, "random_gray_scale": 0, "solarization_prob": 0}
        self.transform = DINOTransform(
            size, (0.32, 1), local_size, (0.05, 0.32), 8, normalize={"mean": [0.3], "std": [0.2]}, **colourless
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        image = np.load(self.paths[number], mmap_mode="r")
        return self.transform(Image.fromarray((image[np.random.randint(len(image))] >> 3).astype(np.uint8)))


def batches(planes, batch_size, steps, device, workers):
    """The global crops and the local ones, on the device."""
    sampler = RandomSampler(planes, num_samples=steps * batch_size)
    for views in DataLoader(planes, batch_size, sampler=sampler, num_workers=workers, pin_memory=device.type == "cuda"):
        views = [view.to(device, non_blocking=True) for view in views]
        yield torch.cat(views[:2]), torch.cat(views[2:])


class Dinov2(nn.Module):
    def __init__(self, size, patch_size):
        super().__init__()
        vit = vit_small_patch16_224(
            img_size=size, patch_size=patch_size, in_chans=1, num_classes=0, dynamic_img_size=True, init_values=1e-5
        )
        backbone = MaskedVisionTransformerTIMM(vit, antialias=False, pos_embed_initialization="skip")
        self.student = nn.ModuleDict({"backbone": backbone, "head": DINOv2ProjectionHead(input_dim=384)})
        last_layer = self.student.head.last_layer
        last_layer.weight = last_layer.weight.detach()  # or weight norm cannot be copied
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()
        update_drop_path_rate(vit, drop_path_rate=0.1, mode="uniform")
        self.cls_loss, self.patch_loss, self.koleo = DINOLoss(), IBOTPatchLoss(), KoLeoLoss()

    def forward(self, global_crops, local_crops, blocks):
        student, teacher = self.student, self.teacher
        hidden = nn.functional.pad(blocks.flatten(1), (1, 0))  # cls is never masked
        with torch.no_grad():
            tokens = teacher.backbone.encode(global_crops)
            teacher_cls, teacher_patches = teacher.head(tokens[:, 0]), teacher.head(tokens[hidden])
        tokens = student.backbone.encode(global_crops, mask=hidden)
        student_cls = student.head(torch.cat([tokens[:, 0], student.backbone.encode(local_crops)[:, 0]]))
        return (
            self.cls_loss(teacher_cls.chunk(2), student_cls.chunk(10), teacher_temp=0.04)
            + self.patch_loss(teacher_patches, student.head(tokens[hidden]), blocks, teacher_temp=0.04)
            + 0.1 * sum(self.koleo(features) for features in tokens[:, 0].chunk(2))
        )


def make_step(model, device, compiled):
    """What takes a step on a batch, for a model that is on the device."""
    precision = hardware.pick_precision("auto", device)
    if compiled:
        for block in [*model.student.backbone.vit.blocks, *model.teacher.backbone.vit.blocks]:
            block.compile(dynamic=False)
    optimizer = torch.optim.AdamW(model.student.parameters(), lr=1e-4, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def step(batch):
        with hardware.autocast(device, precision):
            loss = model(*batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        for module in model.student.values():
            nn.utils.clip_grad_norm_(module.parameters(), 3.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        update_momentum(model.student, model.teacher, m=0.992)
        return loss.detach()

    return step


def draw_masks(batch_size, side, device):
    least = min(4, side**2 // 10)  # it refuses a block larger than its smallest mask
    return random_block_mask((2 * batch_size, side, side), min_num_masks_per_block=least).to(device)


def main(images, metrics, mode, reach, size, local_size, patch_size, batch_size, steps, log_every):
    device, alone = hardware.pick_device(), reach == "step"  # with icvit's allocator settings, which speed it up
    step = make_step(Dinov2(size, patch_size).to(device), device, mode == "compiled")
    crops = batches(Planes(images, size, local_size), batch_size, 2 if alone else steps, device, hardware.cpu_count())
    inputs = ((*pair, draw_masks(batch_size, size // patch_size, device)) for pair in crops)
    inputs = itertools.cycle(list(inputs)) if alone else inputs
    run_steps(lambda: step(next(inputs)), steps, log_every, metrics)


if __name__ == "__main__":
    main(*sys.argv[1:5], *map(int, sys.argv[5:]))
