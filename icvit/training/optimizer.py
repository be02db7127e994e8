"""AdamW or Muon with its schedules, clipping and loss scaling.

Rates and the decision to skip a step live in tensors, so a step never makes the host wait, and a GPU can replay it.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from icvit.hardware import Precision, weight_dtype
from icvit.training.config import OptimizerConfig
from icvit.training.muon import Muon
from icvit.training.objective import Objective, ParameterRule
from icvit.training.parallel import placed_like, whole
from icvit.training.schedules import cosine, warmup_cosine

# Layers between others, which Muon suits. Embeddings and outputs stay with AdamW.
HIDDEN = re.compile(r"\.(attn|mlp)\.")
FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_IT = 2.0**16, 2000  # as in torch's GradScaler


class Optimizer:
    def __init__(
        self, objective: Objective, config: OptimizerConfig, peak_lr: float, steps: int, precision: Precision
    ) -> None:
        self.config, self.peak_lr, self.steps = config, peak_lr, steps
        self.parameters = {name: value for name, value in objective.named_parameters() if value.requires_grad}
        hidden_matrices = {name for name, value in self.parameters.items() if value.ndim == 2 and HIDDEN.search(name)}
        alike: dict[tuple[ParameterRule, bool, bool], list[nn.Parameter]] = defaultdict(list)
        self.clipped_together: dict[str, list[nn.Parameter]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            rule = objective.rule(name)
            decayed = parameter.ndim > 1  # biases, norms and LayerScale are not
            alike[rule, decayed, config.kind == "muon" and name in hidden_matrices].append(parameter)
            unit = {"model": "", "module": rule.module, "tensor": name}[config.clip_each]
            self.clipped_together[unit].append(parameter)
        device, dtype = next(objective.parameters()).device, weight_dtype(precision)
        self.rate, self.decay, self.step_number = torch.zeros(3, dtype=torch.float64, device=device)
        rules = [(rule.lr_scale, rule.frozen_steps) for rule, _, _ in alike]
        self.lr_scales, self.frozen_steps = torch.tensor(rules, dtype=torch.float64, device=device).T
        # AdamW's kernel for GPUs reads a rate as float32.
        self.rates = torch.zeros(len(alike), dtype=torch.float32 if device.type == "cuda" else dtype, device=device)
        self.groups: list[dict[str, Any]] = [
            {"params": values, "lr": rate, "decayed": decayed, "muon": muon}
            for rate, ((_, decayed, muon), values) in zip(self.rates, alike.items(), strict=True)
        ]
        vectors, matrices = ([group for group in self.groups if group["muon"] == muon] for muon in (False, True))
        self.adamw = torch.optim.AdamW(vectors, betas=config.betas, weight_decay=0, fused=True)
        self.muon = Muon(matrices, torch.bfloat16 if precision == "bf16" else dtype) if matrices else None
        self.optimizers: list[torch.optim.Optimizer] = [self.adamw, *([self.muon] if self.muon else [])]
        self.scaler: dict[str, Tensor] = {}
        if precision == "fp16":
            self.scaler["scale"] = torch.full((), FIRST_LOSS_SCALE, device=device)
            self.scaler["_growth_tracker"] = torch.zeros((), dtype=torch.int32, device=device)

    def learning_rate(self, step: int) -> float:
        warmup_steps = round(self.config.warmup * self.steps)
        return warmup_cosine(self.peak_lr, self.config.final_lr, step, warmup_steps, self.steps)

    def schedule(self, step: int) -> None:
        self.rate.fill_(self.learning_rate(step))
        self.decay.fill_(cosine(*self.config.weight_decay, step, self.steps))
        self.step_number.fill_(step)

    def backward(self, loss: Tensor) -> None:
        (loss * self.scaler["scale"] if self.scaler else loss).backward()

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]

    @torch.no_grad()
    def step(self, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Update the weights, unless the loss or a gradient is not finite. Returns (applied, gradient norm)."""
        if self.scaler:
            torch._foreach_mul_(self.gradients(), 1 / self.scaler["scale"])
        norm = self._clip()
        applied = norm.isfinite() & loss.isfinite()
        self.rates.copy_(self.rate * self.lr_scales * (self.step_number >= self.frozen_steps))
        shrinking = (1 - self.rates * self.decay * applied).to(norm.dtype)  # AdamW takes no tensor as its weight decay
        for group, factor in zip(self.groups, shrinking, strict=True):
            if group["decayed"] and (weights := [weight for weight in group["params"] if weight.grad is not None]):
                torch._foreach_mul_(weights, factor)
            group["capturable"] = loss.is_cuda and torch.cuda.is_current_stream_capturing()
        skipped = self.adamw.found_inf = (~applied).float()  # type: ignore[attr-defined]  # the fused kernel's flag
        self.adamw.step()
        if self.muon:
            self.muon.step_if(applied)
        if self.scaler:
            scale, good_steps = self.scaler.values()
            torch._amp_update_scale_(scale, good_steps, skipped, 2.0, 0.5, STEPS_TO_DOUBLE_IT)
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
        return tensors | {f"scaler.{key}": value for key, value in self.scaler.items()}

    def averages(self) -> list[Tensor]:
        """The running averages of the gradients."""
        return [value for name, value in self.state().items() if name.startswith(("exp_avg.", "momentum."))]

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        for full_name, value in tensors.items():
            key, name = full_name.split(".", 1)
            if key == "scaler":
                if name in self.scaler:
                    self.scaler[name].copy_(value)
            else:
                owner = self.muon if self.muon and key == "momentum" else self.adamw
                parameter = self.parameters[name]
                placed = value.to(parameter.device) if key == "step" else placed_like(parameter, value)
                owner.state[parameter][key] = placed.clone()
