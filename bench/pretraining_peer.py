"""The contender of pretraining.py: a ViT-S/16 DINOv2 step from the modules of lightly and timm.

Its crops and masks are made before the clock starts, whereas icvit renders its crops within the step.
"""

import copy
import itertools
import sys

import torch
from harness import serve
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
from lightly.models.modules import DINOv2ProjectionHead, MaskedVisionTransformerTIMM
from lightly.models.utils import random_block_mask, update_drop_path_rate, update_momentum
from timm.models.vision_transformer import vit_small_patch16_224
from torch import nn

from icvit import hardware


def main(batch_size: int, precision: hardware.Precision, compiled: bool) -> None:
    device = hardware.pick_device()  # with the same allocator settings
    vit = vit_small_patch16_224(in_chans=1, num_classes=0, dynamic_img_size=True, init_values=1e-5)
    backbone = MaskedVisionTransformerTIMM(vit, antialias=False, pos_embed_initialization="skip")
    student = nn.ModuleDict({"backbone": backbone, "head": DINOv2ProjectionHead(input_dim=384)}).to(device)
    student.head.last_layer.weight = student.head.last_layer.weight.detach()  # or weight norm cannot be copied
    teacher = copy.deepcopy(student).requires_grad_(False).eval()
    update_drop_path_rate(vit, drop_path_rate=0.1, mode="uniform")
    if compiled:
        for block in [*vit.blocks, *teacher.backbone.vit.blocks]:
            block.compile(dynamic=False)
    cls_loss, patch_loss, koleo = DINOLoss().to(device), IBOTPatchLoss().to(device), KoLeoLoss()
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-4, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    global_crops = torch.randn(2 * batch_size, 1, 224, 224, device=device)
    local_crops = torch.randn(8 * batch_size, 1, 96, 96, device=device)
    masks = itertools.cycle([random_block_mask((2 * batch_size, 14, 14), device=device) for _ in range(8)])

    def loss() -> torch.Tensor:
        blocks = next(masks)
        hidden = nn.functional.pad(blocks.flatten(1), (1, 0))  # cls is never masked
        with torch.no_grad():
            tokens = teacher.backbone.encode(global_crops)
            teacher_cls, teacher_patches = teacher.head(tokens[:, 0]), teacher.head(tokens[hidden])
        tokens = student.backbone.encode(global_crops, mask=hidden)
        student_cls = student.head(torch.cat([tokens[:, 0], student.backbone.encode(local_crops)[:, 0]]))
        return (
            cls_loss(teacher_cls.chunk(2), student_cls.chunk(10), teacher_temp=0.04)
            + patch_loss(teacher_patches, student.head(tokens[hidden]), blocks, teacher_temp=0.04)
            + 0.1 * sum(koleo(features) for features in tokens[:, 0].chunk(2))
        )

    def step() -> None:
        with hardware.autocast(device, precision):
            total = loss()
        scaler.scale(total).backward()
        scaler.unscale_(optimizer)
        for module in student.values():
            nn.utils.clip_grad_norm_(module.parameters(), 3.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        update_momentum(student, teacher, m=0.992)

    serve(step, device)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3] == "compiled")
