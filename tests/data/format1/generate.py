"""Write the format 1 fixtures, which later releases must still read. Never overwrite one.

Each is a format 0 fixture stored again, so `format0/expected.json` holds its answers. To add one,
list it in `CASE_NAMES` and run `python -m tests.data.format1.generate`.
"""

import pickle
from pathlib import Path

import jax

import jaxkde as jk
from tests.serialization.fixtures import CASES, load_fixture

OUTPUT_DIRECTORY = Path(__file__).parent
CASE_NAMES = {
    ".npz": """
        bandwidth_covariance categorical_object_labels histogram_shifts kde_adaptive kde_batch
        kde_bounded_row_slopes kde_custom_profile kde_daily_period kde_engine_grid
        kde_engine_sharded kde_polars kde_product kde_timestamps_x64 kde_weighted normal_mixture_2d
        ordinal_interval_labels regression_frame regression_offset selection_search
    """,
    ".pkl": "kde_pandas model_dict sklearn_regression_array",
}

if __name__ == "__main__":
    for suffix, names in CASE_NAMES.items():
        for name in names.split():
            path = OUTPUT_DIRECTORY / f"{name}{suffix}"
            if path.exists():
                continue
            with jax.enable_x64(CASES[name]["x64"]):
                model = load_fixture(OUTPUT_DIRECTORY.parent / "format0" / f"{name}.pkl")
            if suffix == ".npz":
                jk.save(path, model)
            else:
                path.write_bytes(pickle.dumps(model))
