"""Says in words what `fuse` does with each norm."""

import dataclasses
from collections.abc import Iterator

from jbn._text import as_columns


@dataclasses.dataclass(frozen=True)
class Row:
    """One call of a norm.

    Attributes:
        name: The path of its variables among the arguments, or else its named scope.
        shape: Of its input.
        residual: Whether it adds a residual.
        activation: The name of the function that it applies, or None.
        product: `"folded"`, `"folded while tracing"`, `"input statistics"`, or None if the
            convolution or matrix product in front stays as it is.
        only_on: `"gpu"` or `"cpu"` if that rewrite pays on one of the two alone.
        pooling: Whether it takes in the max pooling after it.
        reasons: Why more was not fused.
        foreign: The norm is not jbn's. It keeps its own arithmetic, and its faults on bad batches.
    """

    name: str
    shape: tuple[int, ...]
    residual: bool = False
    activation: str | None = None
    product: str | None = None
    only_on: str | None = None
    pooling: bool = False
    reasons: tuple[str, ...] = ()
    foreign: bool = False

    @property
    def fused(self) -> str:
        """All that was fused, in a few words."""
        where = f" (on a {self.only_on.upper()})" if self.only_on else ""
        parts = (
            self.product and self.product + where,
            self.residual and "residual",
            self.activation,
            self.pooling and "max pooling",
        )
        return ", ".join(part for part in parts if part) or "nothing"


@dataclasses.dataclass(frozen=True, repr=False)
class FusionReport:
    """What `explain` returns: a row for each call of a norm, in order. It prints as a table.

    Each row has a `name`, a `shape`, and these facts: `residual`, `activation`, `product`,
    `only_on` and `pooling` say what was fused, `fused` puts that in words, and `reasons` says why
    no more was. `foreign` marks a norm that is not jbn's, and so has no guard against bad batches.
    """

    rows: tuple[Row, ...]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index]

    def __repr__(self) -> str:
        cells = [
            [
                (row.name or f"#{i}") + "*" * row.foreign,
                "x".join(map(str, row.shape)),
                row.fused,
                "; ".join(row.reasons),
            ]
            for i, row in enumerate(self.rows)
        ]
        text = as_columns(["norm", "input", "fused", "why not more"], cells, numeric=())
        note = "\n* Not jbn's: it keeps its own arithmetic, and has no guard against bad batches."
        return text + note * any(row.foreign for row in self.rows)
