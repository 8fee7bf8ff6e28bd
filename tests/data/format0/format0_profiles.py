"""The user-defined kernel profile that `kde_custom_profile.pkl` imports by this module's name."""

import jax.numpy as jnp


def evaluate_triangle(u):
    return jnp.maximum(1 - u, 0)
