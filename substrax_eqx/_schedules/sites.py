"""The rules of a run's optimizers, as places that a schedule key can reach."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
from jaxtyping import PyTree

from .._step.optimizers import Owner, describe
from ..optim._description import RuleDescription


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One rule or clip of one optimizer.

    Attributes:
        owner: The optimizer's path.
        rule: What the optimizer tells of it.
        offset: Where that optimizer's leaves start among those of all.
    """

    owner: Owner
    rule: RuleDescription
    offset: int

    @property
    def is_clip(self) -> bool:
        return self.rule.group is None

    @property
    def path(self) -> tuple[str, ...]:
        """The optimizer's path, then the group's name."""
        if self.rule.group is None:
            return self.owner
        return (*self.owner, self.rule.group)

    @property
    def label(self) -> str:
        """Its name in the report."""
        if self.is_clip:
            return " ".join((*self.owner, "clip"))
        return ".".join(self.path).removesuffix(".default")

    @functools.cached_property
    def positions(self) -> Mapping[str, list[int]]:
        """For each field that can vary, where its values are among the leaves of all optimizers."""
        own = self.rule.positions
        return {field: [self.offset + i for i in positions] for field, positions in own.items()}

    def has(self, field: str) -> bool:
        return field in self.positions or field in self.rule.fixed


def sites_of(optimizers: PyTree) -> list[Site]:
    """Every site of an `Optimizer`, or of the dict of them."""
    sites = []
    offset = 0
    for owner, description in describe(optimizers).items():
        sites += [Site(owner, rule, offset) for rule in description.rules()]
        offset += len(jax.tree.leaves(description.optimizer))
    return sites
