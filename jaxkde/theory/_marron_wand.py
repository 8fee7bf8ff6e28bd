"""The test densities of Marron and Wand (1992)."""

from jaxkde.theory._mixture import NormalMixture

# One (weight, mean, standard deviation) per component.
_COMPONENTS: list[list[tuple[float, float, float]]] = [
    [(1, 0, 1)],
    [(1 / 5, 0, 1), (1 / 5, 1 / 2, 2 / 3), (3 / 5, 13 / 12, 5 / 9)],
    [(1 / 8, 3 * ((2 / 3) ** i - 1), (2 / 3) ** i) for i in range(8)],
    [(2 / 3, 0, 1), (1 / 3, 0, 0.1)],
    [(0.1, 0, 1), (0.9, 0, 0.1)],
    [(0.5, -1, 2 / 3), (0.5, 1, 2 / 3)],
    [(0.5, -1.5, 0.5), (0.5, 1.5, 0.5)],
    [(0.75, 0, 1), (0.25, 1.5, 1 / 3)],
    [(0.45, -1.2, 0.6), (0.45, 1.2, 0.6), (0.1, 0, 0.25)],
    [(0.5, 0, 1), *((0.1, i / 2 - 1, 0.1) for i in range(5))],
    [(0.49, -1, 2 / 3), (0.49, 1, 2 / 3), *((1 / 350, (i - 3) / 2, 0.01) for i in range(7))],
    [(0.5, 0, 1), *((2 ** (1 - i) / 31, i + 0.5, 2**-i / 10) for i in range(-2, 3))],
    [
        *((0.46, mean, 2 / 3) for mean in (-1, 1)),
        *((1 / 300, -i / 2, 0.01) for i in (1, 2, 3)),
        *((7 / 300, i / 2, 0.07) for i in (1, 2, 3)),
    ],
    [(2 ** (5 - i) / 63, (65 - 96 / 2**i) / 21, 32 / 63 / 2**i) for i in range(6)],
    [
        *((2 / 7, (12 * i - 15) / 7, 2 / 7) for i in range(3)),
        *((1 / 21, 2 * i / 7, 1 / 21) for i in (8, 9, 10)),
    ],
]


def marron_wand(k: int) -> NormalMixture:
    """Return one of the 15 test densities of Marron and Wand (1992).

    Args:
        k: The number of the density, from 1 (the standard normal) to 15 (the discrete comb).

    Returns:
        A univariate `NormalMixture`.

    Example:
        >>> from jaxkde import theory
        >>> theory.marron_wand(10)
        NormalMixture(6 components, d = 1)
    """
    if k not in range(1, len(_COMPONENTS) + 1):
        raise ValueError(f"k must be an integer from 1 to 15; got {k!r}")
    return NormalMixture(*zip(*_COMPONENTS[int(k) - 1], strict=True))
