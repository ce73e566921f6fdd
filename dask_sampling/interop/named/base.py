"""`Named`: a dataset whose columns or variables a draw can name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.labels.expression import Expression
from dask_sampling.plan.request import Shape


class Named(ABC):
    """A dataset, as far as a draw needs it. Nothing is read until the draw passes over it."""

    @abstractmethod
    def titles(self) -> list[str]: ...

    @abstractmethod
    def labels(self, names: Sequence[str]) -> Any:
        """Return one column, or the combinations of several, in a container of labels."""

    @abstractmethod
    def mask(self, expression: Expression) -> Any: ...

    @abstractmethod
    def unit(self, labels: Dimensions) -> Shape | None:
        """Return what its largest array decodes together, along the axes of these labels."""

    @abstractmethod
    def all_rows(self) -> Dimensions:
        """Return the rows of a draw that has no labels."""

    def matched(self, labels: Any) -> Any:
        """Return labels that name their rows in the order of the data, and others as they are."""
        return labels

    def dimensions(self, labels: Dimensions) -> Dimensions | None:
        """Return the axes that these labels must fit, if that can be told."""
        return None
