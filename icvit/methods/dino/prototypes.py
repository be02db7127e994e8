"""Cross-entropy between teacher and student over K prototypes, without ever holding all the logits.

Centering and Sinkhorn-Knopp both come down to one bias per prototype: the teacher's probabilities are
softmax(logits / temperature + bias). Everything here therefore keeps thin features and forms logits in row chunks.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from icvit import distributed
from icvit.compiler import compilable
from icvit.hardware import matmul_dtype, widen

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**28}  # logits formed at a time
SINKHORN_ROUNDS = 3


class Targets(NamedTuple):
    """The teacher's probabilities for n rows of G views, in factored form."""

    features: Tensor  # (n, G, d), already divided by the temperature
    prototypes: Tensor  # (K, d), in the dtype of matrix products
    bias: Tensor  # (K,)

    def probabilities(self) -> Tensor:
        """(n, G, K)."""
        return _logits(self.features, self.prototypes).add_(self.bias).softmax(dim=-1)


def mean_logits(features: Tensor, valid: Tensor, prototypes: Tensor) -> Tensor:
    """The mean of `features @ prototypes.T` over the valid rows of all processes: (n, d), (n,), (K, d) -> (K,)."""
    with torch.autocast(features.device.type, enabled=False):
        count = distributed.all_sum(valid.sum()).clamp(min=1)
        return prototypes @ (distributed.all_sum((features * valid[:, None]).sum(dim=0)) / count)


def sinkhorn_bias(features: Tensor, valid: Tensor, prototypes: Tensor) -> Tensor:
    """The bias that spreads the valid rows of all processes evenly over the prototypes: (n, d), (n,), (K, d) -> (K,).

    A round scales every prototype's total to one, then every row's, which is the softmax. The first totals are taken
    in the log domain, as exp(logit / 0.04) overflows float32; later ones lie between 1 / K and n.
    """
    chunks = _chunk_count(len(features), prototypes)
    pieces = list(zip(features.chunk(chunks), valid.chunk(chunks), strict=True))
    log_totals = torch.stack([_log_totals(rows, counted, prototypes) for rows, counted in pieces])
    bias = -distributed.logsumexp(log_totals.logsumexp(dim=0))
    for _ in range(SINKHORN_ROUNDS - 1):
        totals = torch.stack([_totals(Targets(rows, prototypes, bias), counted) for rows, counted in pieces])
        bias = bias - distributed.all_sum(totals.sum(dim=0)).clamp(min=1e-30).log()
    return bias


def cross_entropy(student: Tensor, prototypes: Tensor, targets: Targets, pairs: Tensor, weights: Tensor) -> Tensor:
    """The sum over rows i and view pairs (v, g) of weights[i] * pairs[v, g] * CE(teacher[i, g], student[i, v]).

    `student` is (n, V, d), already divided by its temperature; `pairs` is (V, G) and `weights` is (n,).
    """
    return _CrossEntropy.apply(student, prototypes, targets, pairs, weights)


class _CrossEntropy(torch.autograd.Function):
    """Each chunk gives its gradient at once, so that no logits are kept for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, student: Tensor, prototypes: Tensor, targets: Targets, pairs: Tensor, weights: Tensor
    ) -> Tensor:
        # Relative weights keep the products within fp16's range, as the loss scale only arrives in `backward`.
        unit = weights.max().clamp(min=1e-12)
        chunks = _chunk_count(student.shape[0] * student.shape[1], prototypes)
        cast_prototypes = prototypes.to(matmul_dtype(prototypes))
        loss, student_grads, prototypes_grad = student.new_zeros(()), [], torch.zeros_like(prototypes)
        pieces = zip(student.chunk(chunks), targets.features.chunk(chunks), (weights / unit).chunk(chunks), strict=True)
        for rows, teacher, row_weights in pieces:
            chunk_targets = targets._replace(features=teacher)
            chunk_loss, grad = _chunk_loss(
                rows.detach(), cast_prototypes.detach(), chunk_targets, pairs, row_weights, prototypes_grad
            )
            loss += chunk_loss
            student_grads.append(grad)
        ctx.save_for_backward(torch.cat(student_grads), prototypes_grad, unit)
        return loss * unit

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        student_grad, prototypes_grad, unit = ctx.saved_tensors
        return student_grad * (upstream * unit), prototypes_grad * (upstream * unit), None, None, None


@compilable()
def _chunk_loss(
    student: Tensor, prototypes: Tensor, targets: Targets, pairs: Tensor, weights: Tensor, prototypes_grad: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss and its gradient for `student`. The gradient for the prototypes is added to `prototypes_grad`."""
    teacher = targets.probabilities()
    # One target per student view, the sum of the teacher views it is paired with: (n, V, K).
    target = pairs[:, :1] * teacher[:, :1]
    for view in range(1, pairs.shape[1]):
        target.addcmul_(pairs[:, view, None], teacher[:, view, None])
    log_probabilities = _logits(student, prototypes).log_softmax(dim=-1)
    loss = -((target * log_probabilities).sum(dim=(1, 2)) * weights).sum()
    logits_grad = log_probabilities.exp_().mul_(pairs.sum(dim=1, keepdim=True)).sub_(target).to(prototypes.dtype)
    weights = weights[:, None, None]
    prototypes_grad += logits_grad.flatten(0, 1).T @ (student * weights).flatten(0, 1).to(prototypes.dtype)
    return loss, (logits_grad @ prototypes) * weights


@compilable()
def _log_totals(features: Tensor, valid: Tensor, prototypes: Tensor) -> Tensor:
    padding = torch.where(valid, 0, -1e4)[:, None]  # finite, so that a batch of nothing but padding gives no NaN
    logits = _logits(features, prototypes).add_(padding)
    peaks = logits.amax(dim=0)
    return logits.sub_(peaks).exp_().sum(dim=0).log() + peaks


@compilable()
def _totals(targets: Targets, valid: Tensor) -> Tensor:
    return targets.probabilities().mul_(valid[:, None]).sum(dim=0)


def _logits(features: Tensor, prototypes: Tensor) -> Tensor:
    return widen(features.to(prototypes.dtype) @ prototypes.T)


def _chunk_count(rows: int, prototypes: Tensor) -> int:
    return -(-rows * len(prototypes) // CHUNK_LOGITS[prototypes.device.type])
