"""Write the format 0 pickles in this directory, and their answers to `expected.json`.

This needs commit 12e62b2, which wrote format 0: run it with a checkout of that commit on
`PYTHONPATH`. Do not regenerate the files with a later commit.

`expected.json` maps each file's stem to its `protocol`, `x64`, `queries` and `answers`, where
`answers` is `compute_answers(model, queries)`. Tests can import that function under any commit.
Unpickling `kde_custom_profile.pkl` needs this directory on `sys.path`.
"""

import json
import pickle
from datetime import timedelta
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl

import jaxkde as jk
from jaxkde.sklearn import KernelDensity, KernelRegression

OUTPUT_DIRECTORY = Path(__file__).parent
ROW_COUNT = 12
ATTRIBUTES = {
    jk.KDE: "bandwidth data weights widths",
    jk.Regression: "bandwidth data weights y degree",
    jk.Histogram: "edges heights width",
    jk.Categorical: "pmf counts labels smoothing lam a epsilon z",
    jk.Ordinal: "pmf counts labels smoothing lam",
    jk.Bandwidth: "h scale covariance",
    jk.Selection: "model value converged status steps history",
}
METHODS = {
    jk.KDE: "logpdf",
    jk.Regression: "predict",
    jk.Histogram: "pdf cdf",
    jk.theory.NormalMixture: "pdf",
}


def encode_value(value):
    """Convert to JSON types. Dates, durations and other non-numeric values become strings."""
    if isinstance(value, pd.DataFrame | pl.DataFrame):
        return {repr(name): encode_value(value[name]) for name in value.columns}
    if isinstance(value, pd.Series | pl.Series):
        return {"dtype": str(value.dtype), "values": encode_value(value.to_list())}
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        array = np.asarray(value)
        return array.tolist() if array.dtype.kind in "biuf" else array.astype(str).tolist()
    if isinstance(value, list | tuple):
        return [encode_value(item) for item in value]
    return value if value is None or isinstance(value, int | float | str) else str(value)


def decode_queries(queries):
    """Convert a list to an array, and {"columns", "rows"} to a pandas frame."""
    if not isinstance(queries, dict):
        return np.asarray(queries)
    names = [tuple(name) if isinstance(name, list) else name for name in queries["columns"]]
    return pd.DataFrame(queries["rows"], columns=pd.Index(names, tupleize_cols=False))


def compute_answers(model, queries):
    """Return the repr, public attributes and values at `queries` of `model`, as JSON types."""
    if isinstance(model, dict):
        return {name: compute_answers(item, queries) for name, item in model.items()}
    if isinstance(queries, dict) and "vmap" in queries:  # `model` is a batch of models.
        values = jax.vmap(lambda item: item.logpdf(np.asarray(queries["vmap"])))(model)
        return {"repr": repr(model), "logpdf": encode_value(values)}
    points = decode_queries(queries)
    if isinstance(model, KernelDensity | KernelRegression):
        answers = {"parameters": {k: repr(v) for k, v in model.get_params(deep=False).items()}}
        if hasattr(model, "model_"):
            method = "predict" if isinstance(model, KernelRegression) else "score_samples"
            answers[method] = encode_value(getattr(model, method)(points))
            for name in ("model_", "bandwidth_"):
                answers[name] = compute_answers(getattr(model, name), queries)
            for name in ("n_features_in_", "feature_names_in_"):
                answers[name] = encode_value(getattr(model, name, None))
        return answers
    if type(model) not in ATTRIBUTES | METHODS:
        return encode_value(model)
    answers = {"repr": repr(model)}
    for name in ATTRIBUTES.get(type(model), "").split():
        answers[name] = compute_answers(getattr(model, name), queries)
    for name in METHODS.get(type(model), "").split():
        answers[name] = encode_value(getattr(model, name)(points))
    return answers


def build_cases():
    """Return {name: (factory, queries)}. Names that end in `_x64` run with `jax_enable_x64`."""
    from format0_profiles import evaluate_triangle

    rng = np.random.default_rng(0)
    x2 = rng.normal(size=(ROW_COUNT, 2)).round(3)
    x1 = x2[:, 0].copy()
    y = (np.sin(x1) + 0.2 * x2[:, 1]).round(3)
    weights = np.arange(ROW_COUNT) % 5 * 0.5
    missing = np.where(np.arange(ROW_COUNT) == 3, np.nan, x1)
    skewed = (np.arange(1, ROW_COUNT + 1) / ROW_COUNT) ** 4 * 3
    q1, q2 = [-0.5, 0.1, 0.9], [[-0.5, 0.2], [0.1, -0.3], [0.9, 0.4]]
    timestamps, timestamp_queries = 1.7e9 + x1, [1.7e9 + q for q in q1]
    # Two clusters 1e8 apart need the low parts in float32, whatever the origin.
    clusters = timestamps + np.arange(ROW_COUNT) % 2 * 1e8
    cluster_queries = [1.7e9 - 0.5, 1.8e9 + 0.1, 1.8e9 + 0.9]
    full = jk.Bandwidth.from_scale([[0.8, 0.2], [0.2, 0.6]])
    covariance = jk.Bandwidth.from_covariance([[0.6, -0.2], [-0.2, 0.5]])
    counts = [20, 18, 7, 5, 0]
    levels = ["low", "medium", "high"]
    dates = pd.to_datetime(1_700_000_000 + np.arange(ROW_COUNT) ** 2 * 1800, unit="s")
    frame = pd.DataFrame(
        {
            "value": x1,
            "time": dates.tz_localize("UTC").tz_convert("Europe/Paris"),
            "duration": pd.to_timedelta(np.arange(ROW_COUNT) * 7 % 12 * 60, unit="s"),
            "level": pd.Categorical(levels * 4, levels, ordered=True),
            "group": pd.Categorical(list("aabbbc") * 2),
            "flag": x1 > 0,
            "label": list("xyyy") * 3,
        }
    )
    polars_frame = pl.DataFrame(
        {
            "value": x1,
            "time": pl.Series(dates.to_numpy().astype("M8[us]"))
            .dt.replace_time_zone("UTC")
            .dt.convert_time_zone("Europe/Paris"),
            "duration": frame["duration"].to_numpy().astype("m8[us]"),
            "level": pl.Series(levels * 4, dtype=pl.Enum(levels)),
            "group": pl.Series(list("aabbbc") * 2, dtype=pl.Categorical),
            "flag": x1 > 0,
            "label": list("xyyy") * 3,
        }
    )
    widths = [0.7, timedelta(hours=9), timedelta(minutes=3), 0.3, 0.2, 0.1, 0.1]
    frame_queries = {
        "columns": list(frame),
        "rows": [
            [-0.5, "2023-11-15T03:00:00+01:00", 120.0, "low", "a", False, "x"],
            [0.1, "2023-11-16T00:00:00+01:00", 300.0, "high", "b", True, "y"],
            [0.9, "2023-11-17T12:00:00+01:00", 500.0, "medium", "c", True, "y"],
        ],
    }
    date_queries = ["2023-11-15T03:00:00", "2023-11-16T00:00:00", "2023-11-17T12:00:00"]
    named = pd.DataFrame(x2, columns=["a", "b"])
    named_queries = {"columns": ["a", "b"], "rows": q2}
    response = pd.Series(y, name="response")
    triangle = jk.kernels.custom(evaluate_triangle)
    engines = jk.engines
    cases = {}

    def add_case(name, queries, function, *args, **kwargs):
        cases[name] = (lambda: function(*args, **kwargs), queries)

    def add_kde(name, queries, *args, **kwargs):
        add_case(f"kde_{name}", queries, jk.kde, *args, **kwargs)

    for protocol in range(2, 6):
        add_kde(f"protocol{protocol}", q1, x1, 0.7)
    add_kde("pandas_protocol2", frame_queries, frame, widths)
    add_kde("polars_protocol2", frame_queries, polars_frame, widths)
    add_kde("auto", q1, x1)
    add_kde("jax_array", q1, jax.numpy.asarray(x1), 0.7)
    add_kde("weighted", q1, x1, 0.7, weights=weights)
    add_kde("timestamps", cluster_queries, clusters, 0.7)
    add_kde("timestamps_x64", cluster_queries, clusters, 0.7)
    add_kde("full", q2, x2, full)
    add_kde("covariance", q2, x2, covariance)
    add_kde("product", q2, x2, [0.7, 1.5], kernel=["gaussian", "epanechnikov"])
    add_kde("radial", q2, x2, 1.5, kernel="epanechnikov")
    for kernel in ("epanechnikov", "biweight", "triweight", "uniform"):
        add_kde(kernel, q1, x1, 1.5, kernel=kernel)
    add_kde("custom_profile", q1, x1, 1.5, kernel=triangle)
    logistic = jk.kernels.custom(log_profile=jax.scipy.stats.logistic.logpdf)
    add_kde("custom_log_profile", q1, x1, 0.7, kernel=logistic)
    add_kde("bounded", q1, skewed, 0.7, bounds=(0, None))
    # 60 rows give one slope per row at each bound, which varies with the second column.
    depths = rng.exponential(size=60)
    sloped = np.column_stack([depths, depths + 0.3 * rng.normal(size=60)]).round(3)
    add_kde("bounded_row_slopes", q2, sloped, 0.7, bounds=[(0, 9), (None, None)])
    add_kde("periodic", q1, x1, 0.7, periods=(-2, 2))
    add_kde("omit", q1, missing, 0.7, nan_policy="omit")
    add_kde("pandas", frame_queries, frame, widths)
    add_kde("polars", frame_queries, polars_frame, widths)
    add_kde("pandas_series", q1, frame["value"], 0.7)
    add_kde("polars_series", q1, polars_frame["value"], 0.7)
    add_kde("numpy_dates", date_queries, dates.to_numpy(), widths[1])
    add_kde("polars_dates", date_queries, polars_frame["time"].dt.date(), widths[1])
    add_kde("daily_period", date_queries, pd.Series(dates), 7200, periods=timedelta(days=1))
    for name, columns in {"tuple": [("a", 1), ("b", 2)], "integer": [7, 0]}.items():
        queries = {"columns": columns[::-1], "rows": q2}
        add_kde(f"{name}_names", queries, named.set_axis(columns, axis=1), [0.7, 0.5])
    for name, engine in {
        "exact": engines.Exact(2**20, 256),
        "auto": engines.Auto(10**8, 2000, engines.Exact(2**20, 256)),
        "grid": engines.Grid(256),
        "grid_string": "grid",
        "sharded": engines.Sharded(),  # With a mesh it holds devices, which cannot be pickled.
    }.items():
        add_kde(f"engine_{name}", q1, x1, 0.7, engine=engine)
    add_case("kde_adaptive", q1, lambda: jk.adaptive(jk.kde(x1, 0.7)))
    add_case("kde_conditional", q1, lambda: jk.kde(named, full).conditional({"b": 0.3}))
    add_case("kde_marginal", q1, lambda: jk.kde(named, full).marginal("b"))
    add_case("kde_batch", {"vmap": q1}, jax.vmap(lambda x: jk.kde(x, 0.7)), x2.T)

    add_case("regression_degree0", q1, jk.regression, x1, y, 0.7)
    add_case("regression_degree1", q1, jk.regression, x1, y, 0.7, degree=1, weights=weights)
    add_case("regression_offset", q1, jk.regression, x1, y + 1.7e9, 0.7)
    add_case("regression_named_response", q1, jk.regression, frame["value"], response, 0.7)
    add_case("regression_frame", frame_queries, jk.regression, frame, response, widths)
    add_case("histogram", q1, jk.histogram, x1)
    add_case("histogram_shifts", q1, jk.histogram, x1, 1.0, origin=0, shifts=3)
    add_case("histogram_bins", q1, jk.histogram, x1, bins=4, weights=weights)
    add_case("histogram_timestamps", timestamp_queries, jk.histogram, timestamps, bins=4)
    add_case("categorical", None, jk.categorical, counts)
    add_case("categorical_labels", None, jk.categorical, frame["label"].value_counts(), 0.1)
    add_case("ordinal", None, jk.ordinal, counts, 0.3)
    add_case("ordinal_labels", None, jk.ordinal, dict(zip("vwxyz", counts, strict=True)))
    add_case("bandwidth_scalar", None, jk.Bandwidth.from_scale, 0.7)
    add_case("bandwidth_diagonal", None, jk.Bandwidth.from_covariance, [4, 9])
    add_case("bandwidth_triangular", None, jk.Bandwidth.from_scale, [[2, 0], [1, 1]])
    add_case("bandwidth_covariance", None, lambda: covariance)
    add_case("selection_search", q1, jk.select_bandwidth, jk.kde(x1, 0.7), "mlcv", max_steps=30)
    add_case("selection_rule", q1, jk.select_bandwidth, jk.kde(x1, 0.7), "normal")
    add_case("normal_mixture", q1, jk.theory.marron_wand, 6)
    add_case("normal_mixture_2d", q2, jk.theory.NormalMixture, [1, 2], x2[:2], [[1, 2], [2, 1]])

    options = {"kernel": jk.kernels.biweight, "engine": engines.Exact(2**20, 256)}
    add_case("sklearn_density_array", q2, KernelDensity(full).fit, x2)
    add_case("sklearn_density_frame", named_queries, KernelDensity(0.7).fit, named)
    add_case("sklearn_density_unfitted", None, KernelDensity, full, **options)
    add_case("sklearn_regression_array", q2, KernelRegression(2.0, **options).fit, x2, y)
    add_case("sklearn_regression_frame", named_queries, KernelRegression(0.7).fit, named, response)
    add_case("sklearn_regression_unfitted", None, KernelRegression, degree=1)
    add_case(
        "model_dict",
        q1,
        dict,
        kde=jk.kde(x1, 0.7),
        histogram=jk.histogram(x1),
        status=jk.Status.CONVERGED,
    )

    # Labels, names and scikit-learn parameters are stored as the caller's own objects.
    intervals = pd.cut(frame["value"], [-3, -0.6, 0.2, 3])
    add_kde("interval_labels", [0, 1, 2], intervals, 0.3)
    add_case("ordinal_interval_labels", None, jk.ordinal, intervals.value_counts(sort=False), 0.3)
    labels = [frame["time"][0], dates[1].date(), frame["duration"][1], np.int64(3), np.str_("a")]
    add_case(
        "categorical_object_labels", None, jk.categorical, dict(zip(labels, counts, strict=True))
    )
    add_case(
        "sklearn_density_object_parameters",
        None,
        KernelDensity,
        np.float64(0.7),
        periods={"time": timedelta(days=1)},
    )
    return cases


def write_fixtures():
    lines = []
    for name, (factory, queries) in build_cases().items():
        protocol = int(name[-1]) if "protocol" in name else 5
        x64 = name.endswith("_x64")
        with jax.enable_x64(x64):
            model = factory()
            content = pickle.dumps(model, protocol)
            answers = compute_answers(model, queries)
            restored = compute_answers(pickle.loads(content), queries)
        if json.dumps(restored) != json.dumps(answers):
            raise ValueError(f"The answers of {name} differ after unpickling.")
        (OUTPUT_DIRECTORY / f"{name}.pkl").write_bytes(content)
        case = {"protocol": protocol, "x64": x64, "queries": queries, "answers": answers}
        lines.append(f"{json.dumps(name)}: {json.dumps(case)}")
    (OUTPUT_DIRECTORY / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_fixtures()
