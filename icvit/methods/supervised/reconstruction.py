"""ChaMAEViT's reconstruction loss (arXiv 2503.19331)."""

import math

import torch
from torch import Tensor

from icvit.hardware import widen


def reconstruction(predicted: Tensor, patches: Tensor, fourier_share: float) -> Tensor:
    """Squared pixel error and absolute error of Fourier magnitudes, against standardised patches: both (n, P * P)."""
    predicted = widen(predicted)
    target = (patches - patches.mean(dim=1, keepdim=True)) / (patches.var(dim=1, keepdim=True) + 1e-6).sqrt()
    side = math.isqrt(patches.shape[1])
    # Per patch, as in the paper. The released code transforms arbitrary runs of pixels.
    spectra = [torch.fft.fft2(values.unflatten(1, (side, side))).abs() for values in (predicted, target)]
    return torch.lerp((predicted - target).square().mean(), (spectra[0] - spectra[1]).abs().mean(), fourier_share)
