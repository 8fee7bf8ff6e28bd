"""The table of stored names covers every class and field that a model can hold."""

import dataclasses
import enum
import inspect

import pytest

import jaxkde as jk
from jaxkde._core.axes.unbounded import UnboundedAxis
from jaxkde._core.multivariate_kernels import MultivariateKernel
from jaxkde._estimators.base import KernelEstimator
from jaxkde._serialization.table import MODEL_TYPES, STORED_TYPES, TYPES_BY_CLASS, TYPES_BY_NAME


def list_attributes(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if cls is jk.theory.NormalMixture:
        return list(vars(jk.theory.marron_wand(1)))
    return ["value"] if issubclass(cls, enum.Enum) else list(cls._fields)


def list_subclasses(cls):
    return [item for child in cls.__subclasses__() for item in (child, *list_subclasses(child))]


@pytest.mark.parametrize("stored_type", STORED_TYPES, ids=lambda stored_type: stored_type.name)
def test_table_lists_every_field(stored_type):
    assert sorted(stored_type.fields.values()) == sorted(list_attributes(stored_type.cls))
    assert "type" not in stored_type.fields


def test_names_and_classes_are_unique():
    assert len(TYPES_BY_NAME) == len(TYPES_BY_CLASS) == len(STORED_TYPES)


def test_every_public_dataclass_can_be_saved():
    public_classes = set(filter(dataclasses.is_dataclass, (getattr(jk, n) for n in jk.__all__)))
    assert public_classes <= {stored_type.cls for stored_type in MODEL_TYPES}


@pytest.mark.parametrize(
    "base",
    [jk.engines.Engine, jk.kernels.Kernel, KernelEstimator, MultivariateKernel, UnboundedAxis],
)
def test_table_lists_every_subclass(base):
    subclasses = {
        cls
        for cls in list_subclasses(base)
        if cls.__module__.startswith("jaxkde.") and not inspect.isabstract(cls)
    }
    assert subclasses <= TYPES_BY_CLASS.keys()
