"""Select a full bandwidth matrix for the Old Faithful data by likelihood cross-validation."""

import time
from pathlib import Path

import jax
import numpy as np

import jaxkde as jk

FAITHFUL = Path(__file__).resolve().parents[1] / "tests" / "data" / "faithful.csv"


def time_selection(data):
    """Return the selection, and the seconds from the raw array to the finished result."""
    start = time.perf_counter()
    fit = jax.block_until_ready(jk.select_bandwidth(jk.kde(data), "mlcv", structure="full"))
    return fit, time.perf_counter() - start


def main():
    data = np.loadtxt(FAITHFUL, delimiter=",", skiprows=1)
    fit, cold_seconds = time_selection(data)
    warm_seconds = np.median([time_selection(data)[1] for _ in range(9)])

    np.set_printoptions(precision=5, suppress=True)
    print(f"Old Faithful: {len(data)} eruptions; duration and waiting time, in minutes")
    print("\nH as a scale matrix, as in K(H^-1 (x - x_i)) / |H|:")
    print(np.asarray(fit.bandwidth.scale))
    print("\nH H^T, the kernel's covariance (the matrix that R's ks calls H):")
    print(np.asarray(fit.bandwidth.covariance))
    print(f"\ncriterion  {float(fit.value):.6f} (minus the mean leave-one-out log density)")
    print(f"status     {jk.Status(int(fit.status)).name} after {int(fit.steps)} steps")
    print(
        f"time       {cold_seconds:.2f} s for the first call, which compiles; "
        f"{1e3 * warm_seconds:.1f} ms warm"
    )


if __name__ == "__main__":
    main()
