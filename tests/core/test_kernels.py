import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxkde as jk
from tests import oracle
from tests.support import FLOAT32, KERNELS, Q1, Q2, SCALE, X1, X2, assert_finite

# variance, roughness, inefficiency, canonical factor, support
CONSTANTS = {
    "gaussian": (1, 1 / (2 * np.sqrt(np.pi)), 1.0513052, 1, np.inf),
    "epanechnikov": (1 / 5, 3 / 5, 1, 2.2138044, 1),
    "biweight": (1 / 7, 5 / 7, 1.0061360, 2.6226153, 1),
    "triweight": (1 / 9, 350 / 429, 1.0134988, 2.9781059, 1),
    "uniform": (1 / 3, 1 / 2, 1.0758287, 1.7400571, 1),
}
U = np.array([-3.0, -1.0, -0.75, 0.0, 0.25, 1.0, 1.125])


def quadratic_profile(u):
    return 7 * jnp.maximum(1 - u**2, 0)


def gaussian_profile(u):
    return 3 * jnp.exp(-(u**2) / 2)


def log_laplace(u):
    return -u


def get_constants(kernel):
    return kernel.variance, kernel.roughness, kernel.inefficiency, kernel.canonical_factor


@pytest.mark.parametrize("name", KERNELS)
def test_constants_match_closed_forms(name):
    kernel = getattr(jk.kernels, name)
    values = (*get_constants(kernel), kernel.support)
    assert all(isinstance(value, float) for value in values)
    assert values == pytest.approx(CONSTANTS[name], rel=1e-7)


@pytest.mark.parametrize("name", KERNELS)
def test_values_match_oracle(name, precision):
    expected = np.exp(oracle.log_kernel(U[:, None], name))
    precision.assert_close(getattr(jk.kernels, name)(U), expected)


@pytest.mark.parametrize("name", KERNELS)
def test_gradient_is_finite_and_matches_finite_differences(name):
    gradient = jax.jit(jax.vmap(jax.grad(getattr(jk.kernels, name))))(U)
    assert_finite(gradient)
    smooth_mask, step = abs(U) != 1, 1e-5
    above, below = (np.exp(oracle.log_kernel(U[:, None] + shift, name)) for shift in (step, -step))
    expected = (above - below) / (2 * step)
    np.testing.assert_allclose(gradient[smooth_mask], expected[smooth_mask], atol=1e-6)


def test_uniform_support_is_closed(precision):
    model = jk.kde([0.0, 1.0, 2.0], 1.0, kernel="uniform")
    precision.assert_close(model.pdf([1.0, 3.0, 3.001]), [1 / 2, 1 / 6, 0])


def test_kernel_object_and_name_give_equal_densities():
    np.testing.assert_array_equal(
        jk.kde(X1, 0.9, kernel=jk.kernels.biweight).logpdf(Q1),
        jk.kde(X1, 0.9, kernel="biweight").logpdf(Q1),
    )


def test_custom_kernel_is_normalised():
    FLOAT32.assert_close(jk.kernels.custom(quadratic_profile)(U), jk.kernels.epanechnikov(U))


@pytest.mark.parametrize(
    ("profile", "name"), [(quadratic_profile, "epanechnikov"), (gaussian_profile, "gaussian")]
)
def test_custom_kernel_constants_match_closed_forms(profile, name):
    assert get_constants(jk.kernels.custom(profile)) == pytest.approx(CONSTANTS[name][:4], rel=1e-4)


@pytest.mark.parametrize(
    ("profile", "name"), [(quadratic_profile, "epanechnikov"), (gaussian_profile, "gaussian")]
)
def test_custom_radial_kernel_matches_oracle(profile, name):
    model = jk.kde(X2, jk.Bandwidth.from_scale(SCALE), kernel=jk.kernels.custom(profile))
    np.testing.assert_allclose(model.pdf(Q2), oracle.pdf(X2, Q2, SCALE, name), rtol=1e-4)


def test_callable_is_interpreted_as_profile():
    np.testing.assert_allclose(
        jk.kde(X1, 0.9, kernel=quadratic_profile).pdf(Q1),
        oracle.pdf(X1, Q1, 0.9, "epanechnikov"),
        rtol=1e-4,
    )


def test_custom_product_kernel_matches_oracle():
    model = jk.kde(X2, [1.5, 2.0], kernel=[jk.kernels.custom(quadratic_profile), "gaussian"])
    expected = oracle.pdf(X2, Q2, [1.5, 2.0], ["epanechnikov", "gaussian"])
    np.testing.assert_allclose(model.pdf(Q2), expected, rtol=1e-4)


@pytest.mark.parametrize("d", [1, 3, 10])
def test_log_profile_is_normalised_and_does_not_underflow(d):
    model = jk.kde(np.zeros((1, d)), 1.0, kernel=jk.kernels.custom(log_profile=log_laplace))
    radii = np.array([0.0, 2.0, 500.0])
    log_area = np.log(2 * np.pi ** (d / 2) / special.gamma(d / 2)) + special.gammaln(d)
    np.testing.assert_allclose(
        model.logpdf(np.outer(radii, np.eye(d)[0])), -radii - log_area, rtol=1e-4
    )


def test_custom_kernel_gradient_is_finite_at_zero_distance():
    kernel = jk.kernels.custom(log_profile=log_laplace)

    def compute_loss(x, h):
        model = jk.kde(x, h, kernel=kernel)
        return model.logpdf(x).sum() + jk.criteria.mlcv(model)

    assert_finite(jax.jit(jax.grad(compute_loss, argnums=(0, 1)))(X2, 0.7))


def test_custom_requires_exactly_one_profile():
    with pytest.raises(ValueError, match="exactly one of profile and log_profile"):
        jk.kernels.custom()
    with pytest.raises(ValueError, match="exactly one of profile and log_profile"):
        jk.kernels.custom(gaussian_profile, log_profile=log_laplace)
