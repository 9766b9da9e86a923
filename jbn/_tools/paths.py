"""Choosing parts of a model by path, such as `layer1/0/bn1/scale`."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

Where: TypeAlias = str | Sequence[str] | Callable[[str], bool]
"""A glob, a list of globs, or a predicate on a variable's full path."""


def join(parts: Iterable[object]) -> str:
    """Writes a sequence of keys as a path."""
    return "/".join(str(part) for part in parts)


def natural(path: str) -> list[int | str]:
    """The key that sorts `layers/2` before `layers/10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def ancestors(path: str) -> list[str]:
    """Returns `a`, `a/b` and `a/b/c` for `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]


def covers(glob: str, path: str) -> bool:
    """Whether `glob` names `path` or a subtree that holds it. `*` crosses `/`."""
    glob = glob.strip("/")
    # Equality first: a key may itself contain `[` or `?`.
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for name in ancestors(path))


def globs(where: Where, argument: str = "where") -> tuple[str, ...]:
    """Returns the globs in `where` (none for a predicate), or raises if it is neither."""
    if isinstance(where, str):
        return (where,)
    # A filter such as `nnx.Param`, or a layer, is callable too, and would select everything.
    if callable(where) and not isinstance(where, type) and not _is_layer(where):
        return ()
    if isinstance(where, list | tuple | set | frozenset) and all(isinstance(g, str) for g in where):
        return tuple(where)
    got = repr(where) if isinstance(where, type | list | tuple) else type(where).__name__
    raise TypeError(
        f"`{argument}` must be a glob such as 'layer1/*/bn1', a list of globs, or a function "
        f"from a variable's path to a bool; got {got}."
    )


def matcher(where: Where, exclude: Where | None = None) -> Callable[[str], bool]:
    """Returns the test for one variable's path. Unlike `select`, it accepts idle globs."""
    included = _predicate(where, "where")
    if exclude is None:
        return included
    excluded = _predicate(exclude, "exclude")
    return lambda path: included(path) and not excluded(path)


def select(paths: Iterable[str], where: Where, exclude: Where | None = None) -> list[str]:
    """Returns those of the variables' `paths` that `where` covers and `exclude` does not.

    Raises:
        ValueError: A glob matches nothing, or nothing is selected.
        TypeError: `where` or `exclude` is not a glob, a list of globs or a predicate.
    """
    paths = list(paths)
    check_globs(paths, where, "where")
    if exclude is not None:
        check_globs(paths, exclude, "exclude")
    selected = list(filter(matcher(where, exclude), paths))
    if selected:
        return selected
    if exclude is not None and any(map(matcher(where), paths)):
        raise ValueError(f"`exclude={exclude!r}` leaves nothing of `where={where!r}`.")
    example = f", such as {paths[0]!r}" if paths else ""
    raise ValueError(
        f"`where={where!r}` matches nothing. It is tried on each variable's full path{example}."
    )


def check_globs(paths: Sequence[str], where: Where, argument: str = "where") -> None:
    """Raises `ValueError`, with near misses, for a glob that covers none of `paths`."""
    for glob in globs(where, argument):
        if any(covers(glob, path) for path in paths):
            continue
        if close := near_misses(glob, paths):
            hint = f"Did you mean {' or '.join(map(repr, close))}?"
        elif top := list(dict.fromkeys(path.partition("/")[0] for path in paths)):
            more = ", ..." if len(top) > 12 else ""
            hint = f"Paths start with: {', '.join(top[:12])}{more}."
        else:
            hint = "The model has no variables."
        raise ValueError(f"`{argument}` has the glob {glob!r}, which matches nothing. {hint}")


def near_misses(glob: str, paths: Iterable[str], limit: int = 3) -> list[str]:
    """Returns the globs and subtrees that `glob` was most likely meant to be."""
    names = list(dict.fromkeys(name for path in paths for name in ancestors(path)))
    slashed = glob.replace(".", "/").strip("/")
    # PyTorch's dots, a name that lies deeper, and a leading collection such as `params/`.
    repairs = [slashed, f"*/{slashed}", slashed.partition("/")[2]]
    found = [r for r in repairs if r.strip("*/") and any(covers(r, name) for name in names)]
    found += [name for name in names if name.lower() == slashed.lower()]
    found += difflib.get_close_matches(slashed, names, n=limit)
    return list(dict.fromkeys(found))[:limit]


def _predicate(where: Where, argument: str) -> Callable[[str], bool]:
    patterns = globs(where, argument)
    if callable(where):
        return lambda path: bool(where(path))
    return lambda path: any(covers(glob, path) for glob in patterns)


def _is_layer(value: object) -> bool:
    return any(base.__module__.startswith("flax.") for base in type(value).__mro__)
