"""Benchmark results, and their JSON form."""

import dataclasses
import json
from pathlib import Path

# Raise this only with a migration in `load`: files of every released format must still open.
FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Row:
    """One candidate on one case. A figure that was not measured is None.

    Attributes:
        direction: "forward" or "forward+backward".
        compile_seconds: Tracing and compiling.
        memory_bytes: The program's temporary buffers, besides its arguments and results.
        seconds: The median time of one call.
        spread: The interquartile range of the times, over their median.
        moved_bytes: Counted in the compiled program. Not a timing.
        passes: `moved_bytes` over the size of the layer's input.
    """

    case: str
    dtype: str
    direction: str
    candidate: str
    compile_seconds: float | None = None
    memory_bytes: int | None = None
    seconds: float | None = None
    spread: float | None = None
    moved_bytes: int | None = None
    passes: float | None = None
    kernels: int | None = None

    @property
    def group(self) -> tuple[str, str, str]:
        """What the rows that can be compared have in common."""
        return self.case, self.dtype, self.direction


@dataclasses.dataclass(frozen=True)
class Results:
    """One run. `kind` is "timing", or "traffic" for byte counts."""

    kind: str
    hardware: str
    versions: dict[str, str]
    rows: list[Row]

    def ratio(self, row: Row, figure: str | None = None) -> float | None:
        """A figure of this row over Flax's. By default the time, or the bytes moved."""
        figure = figure or ("seconds" if self.kind == "timing" else "moved_bytes")
        flax = [
            getattr(r, figure) for r in self.rows if (r.group, r.candidate) == (row.group, "flax")
        ]
        value = getattr(row, figure)
        return value / flax[0] if value is not None and flax and flax[0] else None

    def to_json(self) -> str:
        """The stored form."""
        return json.dumps({"format": FORMAT} | dataclasses.asdict(self), indent=1)


def load(path: Path) -> Results:
    """Reads what `to_json` wrote."""
    try:
        stored = json.loads(path.read_bytes())
        version = stored.pop("format")
        if version == FORMAT:
            return Results(**stored | {"rows": [Row(**row) for row in stored["rows"]]})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} was not written by `jbn bench --json`: {error!r}") from None
    raise ValueError(f"{path} has format {version!r}, and this jbn reads {FORMAT}: upgrade jbn.")
