"""Choosing parts of a model by path, such as `layer1/0/bn1/scale`."""

import bisect
import collections
import difflib
import fnmatch
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

Where: TypeAlias = str | type | Sequence[str | type] | Callable[[str], bool]
"""A glob, a layer type, a list of those, or a predicate on a variable's full path."""

IsA: TypeAlias = Callable[[str, type], bool]
"""Whether the layer at a path is of a type. The model itself has an empty path."""

_WILDCARD = re.compile(r"[*?\[]")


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


def items(where: Where, argument: str = "where") -> tuple[str | type, ...]:
    """Returns the globs and layer types in `where` (none for a predicate), or raises."""
    if isinstance(where, str) or _is_layer_type(where):
        return (where,)  # pyright: ignore[reportReturnType]
    # A filter such as `nnx.Param`, or a layer, is callable too, and would select everything.
    if callable(where) and not isinstance(where, type) and not _is_flaxs(type(where)):
        return ()
    is_list = isinstance(where, list | tuple | set | frozenset)
    if is_list and all(isinstance(item, str) or _is_layer_type(item) for item in where):
        return tuple(where)
    got = repr(where) if isinstance(where, type | list | tuple) else type(where).__name__
    raise TypeError(
        f"`{argument}` must be a glob such as 'layer1/*/bn1', a layer type such as `BatchNorm`, a "
        f"list of those, or a function from a variable's path to a bool; got {got}."
    )


def is_empty(where: object) -> bool:
    """Whether `where` is a list with nothing in it."""
    return isinstance(where, list | tuple | set | frozenset) and not where


def globs(where: Where, argument: str = "where") -> tuple[str, ...]:
    """Returns the globs in `where`."""
    return tuple(item for item in items(where, argument) if isinstance(item, str))


class Part:
    """What one `where` or `exclude` covers. A test takes no longer for many globs than for one.

    A glob that is itself among the `known` paths, or above one, means that path alone.
    """

    def __init__(self, where: Where | None, argument: str, known: Iterable[str] = ()) -> None:
        given = () if where is None else items(where, argument)
        self.types = tuple(item for item in given if isinstance(item, type))
        self._predicate = where if callable(where) and not given else None
        self._names = {item.strip("/") for item in given if isinstance(item, str)}
        wild = set(filter(_WILDCARD.search, self._names))
        wild -= _subtrees(known) if wild - {"*"} else set()
        self._patterns: dict[str, list[Callable[[str], object]]] = collections.defaultdict(list)
        for glob in wild:
            self._patterns[_fixed_start(glob).rpartition("/")[0]].append(_pattern(glob))

    def covers(self, path: str, is_a: IsA = lambda layer, cls: False) -> bool:
        """Whether it covers the variable at `path`."""
        if self._predicate is not None:
            return bool(self._predicate(path))
        names = ancestors(path)
        layers = "", *names[:-1]
        patterns = (pattern for layer in layers for pattern in self._patterns.get(layer, ()))
        return (
            not self._names.isdisjoint(names)
            or any(any(map(pattern, names)) for pattern in patterns)
            or any(is_a(layer, cls) for cls in self.types for layer in layers)
        )


class Selection:
    """The test for one variable's path. Unlike `select`, it accepts idle globs."""

    def __init__(self, where: Where, exclude: Where | None, known: Iterable[str] = ()) -> None:
        first, second = itertools.tee(known)
        self.where, self.exclude = Part(where, "where", first), Part(exclude, "exclude", second)
        self.types = self.where.types + self.exclude.types

    def __call__(self, path: str, is_a: IsA = lambda layer, cls: False) -> bool:
        return self.where.covers(path, is_a) and not self.exclude.covers(path, is_a)


def matcher(where: Where) -> Callable[[str], bool]:
    """Returns the test for one variable's path."""
    return Selection(where, None)


def by_class(classes: Mapping[str, type]) -> IsA:
    """The test for layers whose classes are all known."""
    return lambda layer, cls: issubclass(classes.get(layer, object), cls)


def select(
    paths: Iterable[str],
    where: Where,
    exclude: Where | None = None,
    classes: Mapping[str, type] | None = None,
) -> list[str]:
    """Returns those of the variables' `paths` that `where` covers and `exclude` does not.

    `classes` has the class of each layer, if they are known.

    Raises:
        ValueError: A glob or type matches nothing, or nothing is selected.
        TypeError: `where` or `exclude` is of the wrong kind.
    """
    paths = list(paths)
    items(where)
    selection, is_a = Selection(where, exclude, paths), by_class(classes or {})
    if selection.types and classes is None:
        raise TypeError("Layer types cannot be told from these variables: use globs instead.")
    for argument, given in (("where", where), ("exclude", exclude)):
        if given is not None:
            check_globs(paths, given, argument)
            check_types(set((classes or {}).values()), given, argument)
    selected = [path for path in paths if selection(path, is_a)]
    if selected:
        return selected
    if any(selection.where.covers(path, is_a) for path in paths):
        raise ValueError(f"`exclude={exclude!r}` leaves nothing of `where={where!r}`.")
    example = f", such as {paths[0]!r}" if paths else ""
    raise ValueError(
        f"`where={where!r}` matches nothing. It is tried on each variable's full path{example}."
    )


def idle_globs(paths: Iterable[str], where: Where, argument: str = "where") -> list[str]:
    """Returns the globs that cover none of `paths`."""
    names = _subtrees(paths)
    ordered = sorted(names)

    def is_used(glob: str) -> bool:
        start = _fixed_start(glob)
        later = map(ordered.__getitem__, range(bisect.bisect_left(ordered, start), len(ordered)))
        near = itertools.takewhile(lambda name: name.startswith(start), later)
        return glob in names or any(map(_pattern(glob), near))

    return [glob for glob in globs(where, argument) if not is_used(glob.strip("/"))]


def is_open_ended(where: Where, paths: Iterable[str]) -> bool:
    """Tells whether `where` has a predicate, or a wildcard that is no name among `paths`."""
    is_predicate = callable(where) and not items(where)
    wild = {glob.strip("/") for glob in globs(where) if _WILDCARD.search(glob)}
    return is_predicate or bool(wild - _subtrees(paths))


def check_globs(paths: Sequence[str], where: Where, argument: str = "where") -> None:
    """Raises `ValueError`, with near misses, for a glob that covers none of `paths`."""
    for glob in idle_globs(paths, where, argument):
        raise ValueError(no_match(paths, glob, argument))


def no_match(paths: Sequence[str], glob: str, argument: str) -> str:
    """What to say of a glob that covers none of `paths`."""
    if close := near_misses(glob, paths):
        hint = f"Did you mean {' or '.join(map(repr, close))}?"
    elif top := list(dict.fromkeys(path.partition("/")[0] for path in paths)):
        hint = f"Paths start with: {', '.join(top[:12])}{', ...' * (len(top) > 12)}."
    else:
        hint = "The model has no variables."
    return f"`{argument}` has the glob {glob!r}, which matches nothing. {hint}"


def check_types(classes: Collection[type], where: Where, argument: str) -> None:
    """Raises `ValueError` for a layer type of which the model, with these classes, has none."""
    for cls in Part(where, argument).types:
        if not any(issubclass(found, cls) for found in classes):
            names = ", ".join(sorted({found.__name__ for found in classes}))
            raise ValueError(
                f"`{argument}` has the type {cls.__module__}.{cls.__name__}, which matches "
                f"nothing. The model's layers are of the types {names}."
            )


def listed(paths: Iterable[str], limit: int = 5) -> str:
    """Names some layers or variables in a message."""
    names = [repr(path) if path else "the model" for path in sorted(set(paths), key=natural)]
    return ", ".join(names[:limit]) + f" and {len(names) - limit} more" * (len(names) > limit)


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


def _subtrees(paths: Iterable[str]) -> set[str]:
    return {name for path in paths for name in ancestors(path)}


def _fixed_start(glob: str) -> str:
    return _WILDCARD.split(glob, maxsplit=1)[0]


def _pattern(glob: str) -> Callable[[str], object]:
    return lambda name: fnmatch.fnmatchcase(name, glob)


def _is_flaxs(cls: type, name: str | None = None) -> bool:
    return any(b.__module__.startswith("flax.") and name in (None, b.__name__) for b in cls.__mro__)


def _is_layer_type(value: object) -> bool:
    return isinstance(value, type) and _is_flaxs(value, "Module")
