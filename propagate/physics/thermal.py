"""Boltzmann weights and Arrhenius rates."""

from typing import Any

import numpy as np

from propagate.numerics.layers import Layers


def coldness(temperature: Any, reference: Any = None) -> Any:
    """1/T, or 1/T - 1/Tref, in [1/K] from [K]. Nodata at and below absolute zero."""
    inverse = np.where(temperature > 0, 1 / temperature, np.nan)
    return inverse if reference is None else inverse - coldness(reference)


def weight(exponent: Any, prefactor: Any = None) -> Any:
    """A·exp(z), for z = -β·E·s [1]."""
    if prefactor is None:
        return np.exp(exponent)
    # In halves, so that a large A is not lost to an exponential that underflows on its own.
    half = np.exp(0.5 * exponent)
    return prefactor * half * half


def population(exponent: Any, prefactor: Any, states: Layers) -> Any:
    """A·exp(z) / Σ A·exp(z), with the largest z taken out so that nothing overflows."""
    weights = weight(exponent - states.maximum(exponent), prefactor)
    return weights / states.total(weights)
