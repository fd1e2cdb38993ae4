"""Obeying JAX's debugging switches: `disable_jit`, `debug_nans` and `debug_infs`."""

import contextlib
import contextvars
import io
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
"""What tracing raises on code such as `float(x)` or `if x > 0`."""


class _Checks(NamedTuple):
    """The values at which JAX raises."""

    nans: bool
    infs: bool

    @classmethod
    def now(cls) -> "_Checks":
        return cls(jax.debug_nans.value, jax.debug_infs.value)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with jax.debug_nans(self.nans), jax.debug_infs(self.infs):
            yield


_NO_CHECKS = _Checks(nans=False, infs=False)
_checks_of_hooks = contextvars.ContextVar("checks_of_hooks", default=_NO_CHECKS)


def is_eager() -> bool:
    """Whether code is to run operation by operation, on concrete arrays."""
    return jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def checks_values() -> bool:
    """Whether JAX is to raise at a NaN or an infinity."""
    return any(_Checks.now())


def would_raise_at(tree: PyTree) -> bool:
    """Whether these arrays hold a value that JAX is to raise at."""
    checks = _Checks.now()
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    if checks.nans and any(jnp.isnan(x).any() for x in floats):
        return True
    return checks.infs and any(jnp.isinf(x).any() for x in floats)


@contextlib.contextmanager
def checking_hooks_alone() -> Iterator[None]:
    """Inside, JAX raises only within `as_hook`. The trainer's own code must handle NaNs."""
    token = _checks_of_hooks.set(_Checks.now())
    try:
        with _NO_CHECKS.applied():
            yield
    finally:
        _checks_of_hooks.reset(token)


def as_hook(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The function, under the checks that `checking_hooks_alone` has set aside."""

    def checked(*arguments: PyTree) -> PyTree:
        with _checks_of_hooks.get().applied():
            return function(*arguments)

    return checked


@contextlib.contextmanager
def tracing_unseen() -> Iterator[None]:
    """For a trace that looks at the hooks' structure.

    Under `disable_jit` the user wants to see values, so it neither prints nor stops at breakpoints.
    """
    if not is_eager():
        yield
        return
    breakpoint_hook = sys.breakpointhook
    try:
        sys.breakpointhook = lambda *arguments, **keywords: None
        with jax.disable_jit(False), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.breakpointhook = breakpoint_hook
