"""AdamW or Muon with its schedules, clipping and loss scaling. No step makes the host wait for the device."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from icvit.hardware import Precision, weight_dtype
from icvit.training.config import OptimizerConfig
from icvit.training.muon import Muon
from icvit.training.parallel import placed_like, whole
from icvit.training.schedules import cosine, warmup_cosine
from icvit.training.task import ParameterRule, Task

HIDDEN = re.compile(
    r"\.(attn|mlp)\."
)  # layers between others, which Muon suits; embeddings and outputs stay with AdamW


class Optimizer:
    def __init__(self, task: Task, config: OptimizerConfig, peak_lr: float, steps: int, precision: Precision) -> None:
        self.config, self.peak_lr, self.steps = config, peak_lr, steps
        self.parameters = {name: value for name, value in task.named_parameters() if value.requires_grad}
        hidden_matrices = {name for name, value in self.parameters.items() if value.ndim == 2 and HIDDEN.search(name)}
        alike: dict[tuple[ParameterRule, bool, bool], list[nn.Parameter]] = defaultdict(list)
        self.clipped_together: dict[str, list[nn.Parameter]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            rule = task.rule(name)
            decayed = parameter.ndim > 1  # biases, norms and LayerScale are not
            alike[rule, decayed, config.kind == "muon" and name in hidden_matrices].append(parameter)
            unit = {"model": "", "module": rule.module, "tensor": name}[config.clip_each]
            self.clipped_together[unit].append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": values, "rule": rule, "decayed": decayed, "muon": muon}
            for (rule, decayed, muon), values in alike.items()
        ]
        self.adamw = torch.optim.AdamW([group for group in groups if not group["muon"]], betas=config.betas, fused=True)
        matrices = [group for group in groups if group["muon"]]
        dtype = torch.bfloat16 if precision == "bf16" else weight_dtype(precision)
        self.muon = Muon(matrices, dtype) if matrices else None
        self.optimizers: list[torch.optim.Optimizer] = [self.adamw, *([self.muon] if self.muon else [])]
        self.scaler = torch.amp.GradScaler(next(task.parameters()).device.type, enabled=precision == "fp16")

    def learning_rate(self, step: int) -> float:
        warmup_steps = round(self.config.warmup * self.steps)
        return warmup_cosine(self.peak_lr, self.config.final_lr, step, warmup_steps, self.steps)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, step: int, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Update the weights, unless the loss or a gradient is not finite. Returns (applied, gradient norm)."""
        rate, decay = self.learning_rate(step), cosine(*self.config.weight_decay, step, self.steps)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group["rule"].lr_scale * (step >= group["rule"].frozen_steps)
                group["weight_decay"] = decay * group["decayed"]
            self.scaler.unscale_(optimizer)
        norm = self._clip()
        applied = norm.isfinite() & loss.isfinite()
        self.adamw.found_inf = (~applied).float()  # type: ignore[attr-defined]  # the fused kernel's skip flag
        self.adamw.step()
        if self.muon:
            self.muon.step_if(applied)
        self.scaler.update()
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        return applied, norm

    def _clip(self) -> Tensor:
        """Clip each unit's gradients, and return the norm of all before clipping."""
        norms = []
        for parameters in self.clipped_together.values():
            if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
                norms.append(whole(nn.utils.get_total_norm(gradients, foreach=True)))
                if self.config.clip is not None:
                    nn.utils.clip_grads_with_norm_(parameters, self.config.clip, norms[-1], foreach=True)
        return torch.stack(norms).norm()

    def state(self) -> dict[str, Tensor]:
        """Tensors by parameter name, so that a checkpoint does not depend on how parameters are grouped."""
        tensors = {
            f"{key}.{name}": value
            for optimizer in self.optimizers
            for name, parameter in self.parameters.items()
            for key, value in optimizer.state.get(parameter, {}).items()
        }
        scaler = {f"scaler.{key}": torch.tensor(value) for key, value in self.scaler.state_dict().items()}
        return tensors | scaler

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        scaler = {}
        for full_name, value in tensors.items():
            key, name = full_name.split(".", 1)
            if key == "scaler":
                scaler[name] = value.item()
            else:
                owner = self.muon if self.muon and key == "momentum" else self.adamw
                parameter = self.parameters[name]
                placed = value.to(parameter.device) if key == "step" else placed_like(parameter, value)
                owner.state[parameter][key] = placed.clone()
        if scaler:
            self.scaler.load_state_dict(scaler)
