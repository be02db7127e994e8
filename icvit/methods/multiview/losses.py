"""Losses on embeddings (G, V, n, d): G sub-batches, V views, and n planes that must differ from each other."""

import torch
import torch.nn.functional as F
from torch import Tensor

DISTORTION = 0.5  # the coding rate's epsilon squared
KNOTS, LAST_KNOT = 17, 3.0  # where SIGReg compares characteristic functions


def disagreement(embeddings: Tensor) -> Tensor:
    """The mean squared distance of a view from the mean of its plane's views."""
    return (embeddings - embeddings.mean(dim=1, keepdim=True)).square().sum(dim=-1).mean()


def coding_rate(unit: Tensor) -> Tensor:
    """log det(I + d / (n eps²) Z'Z) / 2 of unit vectors, averaged. It is greatest where they are orthogonal."""
    count, width = unit.shape[-2:]
    gram = unit @ unit.mT if count < width else unit.mT @ unit  # both give that determinant
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    factor = torch.linalg.cholesky_ex(identity + width / (count * DISTORTION) * gram).L  # _ex does not wait for a GPU
    return factor.diagonal(dim1=-2, dim2=-1).log().sum(dim=-1).mean()


def scaled_coding_rate(unit: Tensor) -> Tensor:
    """So that one weight serves any number of planes and dimensions."""
    count, width = unit.shape[-2:]
    return coding_rate(unit) * 2 * DISTORTION * (count + width) / (count * width)


def coding_rate_loss(embeddings: Tensor, weight: float) -> tuple[Tensor, dict[str, Tensor]]:
    """The first term is one less the mean cosine between two views of a plane."""
    unit, views = F.normalize(embeddings, dim=-1), embeddings.shape[1]
    apart, rate = disagreement(unit) * views / (views - 1), scaled_coding_rate(unit)
    return apart - weight * rate, {"agreement_loss": apart, "coding_rate_loss": -rate}


def sigreg(embeddings: Tensor, directions: Tensor) -> Tensor:
    """LeJEPA's distance from an isotropic Gaussian: the Epps-Pulley statistic along `directions` (G, d, M)."""
    knots = torch.linspace(0, LAST_KNOT, KNOTS, dtype=embeddings.dtype, device=embeddings.device)
    gaussian = (-knots.square() / 2).exp()  # its characteristic function, and the weight of a knot
    angles = (embeddings @ F.normalize(directions, dim=1)[:, None])[..., None] * knots  # (G, V, n, M, KNOTS)
    errors = (angles.cos().mean(dim=2) - gaussian).square() + angles.sin().mean(dim=2).square()
    return 2 * embeddings.shape[2] * torch.trapezoid(errors * gaussian, knots).mean()  # the integrand is even


def lejepa_loss(embeddings: Tensor, directions: Tensor, weight: float) -> tuple[Tensor, dict[str, Tensor]]:
    """With the paper's lambda as weight / (1 + weight)."""
    apart, distance = disagreement(embeddings) / embeddings.shape[-1], sigreg(embeddings, directions)
    return (apart + weight * distance) / (1 + weight), {"agreement_loss": apart, "sigreg_loss": distance}
