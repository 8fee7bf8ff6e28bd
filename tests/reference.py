"""Loaders for the reference cases in `tests/data`."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

DATA = Path(__file__).parent / "data"


def read_columns(file, *names):
    """Read columns of a CSV file: shape (n,) for one name, (n, d) for several."""
    header = (DATA / file).read_text().partition("\n")[0].split(",")
    column_indices = [header.index(name) for name in names]
    return np.loadtxt(DATA / file, delimiter=",", skiprows=1, usecols=column_indices)


@dataclass(frozen=True)
class Case:
    record: dict

    @property
    def data(self):
        return read_columns(self.record["data"]["file"], *self.record["data"]["columns"])

    @property
    def weights(self):
        name = self.record["data"].get("weights")
        return name and read_columns(self.record["data"]["file"], name)

    @property
    def response(self):
        return read_columns(self.record["data"]["file"], self.record["data"]["response"])

    @property
    def points(self):
        return np.array(self.record["points"])

    @property
    def params(self):
        return self.record["params"]

    @property
    def extra(self):
        return self.record["extra"]

    @property
    def kernel(self):
        name = self.params["kernel"]
        return [name] * len(self.params["h"]) if self.params.get("form") == "product" else name

    @property
    def scale(self):
        """The given bandwidth as a number, one number per column, or a scale matrix."""
        if "H" in self.params:
            return np.linalg.cholesky(self.params["H"])
        return np.array(self.params["B"] if "B" in self.params else self.params["h"])

    def __contains__(self, name):
        return name in self.record["values"]

    def __getitem__(self, name):
        values = np.array(self.record["values"][name], dtype=float)
        return np.where(np.isnan(values), -np.inf, values)

    def check(self, name, actual, *, rtol=0.0, atol=0.0):
        """Compare with the source, at the case's own tolerance or the given one if looser."""
        case_tolerance = self.record["tolerance"][name]
        np.testing.assert_allclose(
            actual,
            self[name],
            rtol=max(rtol, case_tolerance["rtol"]),
            atol=max(atol, case_tolerance["atol"]),
        )


def parametrize_cases(*files, ending="", holding=""):
    """Parametrise `case` over the cases of these files whose id has the given parts."""
    records = [r for file in files for r in json.loads((DATA / f"{file}.json").read_text())]
    records = [record for record in records if holding in record["id"]]
    parameters = [pytest.param(Case(r), id=r["id"]) for r in records if r["id"].endswith(ending)]
    assert parameters, f"no case in {files} ends with {ending!r}"
    return pytest.mark.parametrize("case", parameters)
