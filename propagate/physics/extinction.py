"""Beer-Lambert extinction through a plane-parallel medium, without refraction or rescattering."""

import math
from typing import Any

import numpy as np

from propagate.numerics.dual import with_slope
from propagate.numerics.layers import Layers
from propagate.units import DB_PER_NEPER


@with_slope(lambda degrees: np.sin(np.radians(degrees)) * (-math.pi / 180))
def _cos_degrees(degrees: Any) -> Any:
    # 90 - θ is exact near the horizon, where θ in radians has lost the digits that matter.
    return np.sin(np.radians(90 - abs(degrees)))


def air_mass(angle: Any, unit: str) -> Any:
    """1/cos θ, for θ from the vertical in [deg], in [rad], or as its cosine. Nodata from 90° on."""
    if unit == "cos":
        return np.where((angle > 0) & (angle <= 1), 1 / angle, np.nan)
    if unit == "deg":
        return np.where(abs(angle) < 90, 1 / _cos_degrees(angle), np.nan)
    return np.where(abs(angle) < math.pi / 2, 1 / np.cos(angle), np.nan)


def transmittance(tau: Any) -> Any:
    """T = exp(-τ), for the optical depth τ [1] of the whole path."""
    return np.exp(-tau)


def absorptance(tau: Any) -> Any:
    """1 - T, without the cancellation of a thin medium."""
    return -np.expm1(-tau)


def loss_db(tau: Any) -> Any:
    """-10·log10(T) [dB], which stays finite where T underflows."""
    return DB_PER_NEPER * tau


def attenuate(signal: Any, background: Any, tau: Any) -> Any:
    """S·T + B·(1 - T), with the signal S and the medium's own B in one linear unit of power."""
    return signal * transmittance(tau) + background * absorptance(tau)


def correct(signal: Any, background: Any, tau: Any) -> Any:
    """(S - B·(1 - T)) / T, the inverse of `attenuate`."""
    return (signal - background * absorptance(tau)) / transmittance(tau)


def from_decibels(level: Any) -> Any:
    return np.exp(level * (1 / DB_PER_NEPER))


def to_decibels(power: Any) -> Any:
    """Nodata where the power is not positive."""
    return np.where(power > 0, 10 * np.log10(power), np.nan)


def depth_so_far(layer_depth: Any, layers: Layers, at: str, reverse: bool) -> Any:
    """Σ κᵢ·Δzᵢ [1] down to the top (entry), middle or bottom (exit) of each layer."""
    before = layers.before(layer_depth, reverse)
    if at == "top":
        return before
    return before + (0.5 * layer_depth if at == "middle" else layer_depth)
