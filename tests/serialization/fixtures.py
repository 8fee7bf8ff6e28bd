"""The committed files of each format, with the answers of the release that wrote format 0."""

import json
from pathlib import Path

import jax

import jaxkde as jk
from tests.data.format0.format0_profiles import evaluate_triangle

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
CASES = json.loads((DATA_DIRECTORY / "format0" / "expected.json").read_text())
CUSTOM_KERNELS = {
    "kde_custom_profile": jk.kernels.custom(evaluate_triangle),
    "kde_custom_log_profile": jk.kernels.custom(log_profile=jax.scipy.stats.logistic.logpdf),
}


def load_fixture(path):
    return jk.load(path, kernel=CUSTOM_KERNELS.get(path.stem))
