"""Every public attribute of a model is documented."""

import re
from pathlib import Path

import pytest

import jaxkde as jk
from tests.support import X1

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
MODEL_FACTORIES = {
    "KDE": lambda: jk.kde(X1, 1.0),
    "Regression": lambda: jk.regression(X1, X1, 1.0),
    "Histogram": lambda: jk.histogram(X1, 1.0),
}


def read_documented_names():
    """Return the names used as `name`, `name(...)` or `model.name`; prose does not count."""
    text = "\n".join(path.read_text(encoding="utf-8") for path in DOCS_DIRECTORY.rglob("*.md"))
    owners = "|".join(["model", *MODEL_FACTORIES])
    return {*re.findall(r"`(\w+)[`(]", text), *re.findall(rf"\b(?:{owners})\.(\w+)", text)}


@pytest.mark.parametrize("class_name", MODEL_FACTORIES)
def test_public_attributes_are_documented(class_name):
    model = MODEL_FACTORIES[class_name]()
    assert type(model) is getattr(jk, class_name)
    public_names = {name for name in dir(model) if not name.startswith("_")}
    assert public_names - read_documented_names() == set()
