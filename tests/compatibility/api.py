"""Describing the public Python names, and comparing two descriptions of one name."""

import ast
import contextlib
import enum
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Sequence
from concurrent.futures import Future
from inspect import Parameter

MODULES = "trilane", "trilane.aio", "trilane.backend", "trilane.dask"

# Only Trilane makes these, so their constructors' arguments are not public.
_HANDLES = {"Buffer", "Burst", "Client", "Job", "Model", "Request", "Stream", "Tensor"}
# Special methods that no caller relies on, or that differ between versions of Python.
_INCIDENTAL = {
    f"__{name}__"
    for name in (
        *("init", "new", "post_init", "del", "repr", "replace", "annotate_func"),
        *("setattr", "delattr", "getstate", "setstate", "getnewargs"),
    )
}


def describe_all(*, inherited=False):
    """Each public name and member. ``inherited`` adds the members from other packages' bases."""
    facts = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            facts |= _describe(f"{module.__name__}.{name}", getattr(module, name), inherited)
    return facts


def breaks(recorded, today):
    """Say how today's facts differ from the recorded, leaving out what breaks no caller."""
    for name, old in recorded.items():
        if name not in today:
            yield f"{name} is gone"
        elif not _is_compatible(old, today[name]):
            yield f"{name} was {old}, and is {today[name]}"


def _describe(path, value, inherited):
    if not inspect.isclass(value):
        return {path: _signature(value) if inspect.isfunction(value) else "attribute"}
    facts = {path: "class"}
    facts |= {
        f"{path} derives from {base.__name__}": "" for base in value.__mro__[1:] if _matters(base)
    }
    if path.rpartition(".")[2] not in _HANDLES and not issubclass(value, enum.Enum):
        with contextlib.suppress(ValueError):  # A built-in exception has no signature.
            facts[f"{path}()"] = _signature(value)
    if inspect.isabstract(value):
        facts[f"{path} needs"] = ", ".join(sorted(value.__abstractmethods__))
    for member in sorted(_members(value, inherited)):
        facts[f"{path}.{member}"] = _describe_member(value, member)
    return facts


def _is_ours(kind):
    return kind.__module__.startswith("trilane")


def _matters(base):
    """Whether a user might name this base class in ``except`` or ``isinstance``."""
    if _is_ours(base):
        return issubclass(base, Exception)
    return issubclass(base, Exception) or base in (Future, Sequence, enum.Enum, int, str, tuple)


def _members(kind, inherited):
    names = set(dir(kind) if inherited else ())
    for base in filter(_is_ours, kind.__mro__):
        names |= {name for name in vars(base) if not name.startswith("_")}
        names |= {name for name, value in vars(base).items() if inspect.isfunction(value)}
        names |= inspect.get_annotations(base).keys() | _assigned_to_self(base)
    return {name for name in names - _INCIDENTAL if name[0] != "_" or name.endswith("__")}


@functools.cache
def _assigned_to_self(kind):
    return {
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def _describe_member(kind, name):
    value = getattr(kind, name, ...)
    if name.endswith("__"):
        return "special method" if callable(value) else "disabled"
    if isinstance(value, kind) and isinstance(value, enum.Enum):
        return f"= {value.value!r}"
    if inspect.isfunction(value) or inspect.ismethod(value):
        return _signature(value)
    is_constant = isinstance(value, str | int | None) and name not in _assigned_to_self(kind)
    return f"= {value!r}" if is_constant else "attribute"


def _signature(function):
    """A ``def`` line without annotations. ``**Unpack[...]`` is spelt out as its keywords."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if unpacked := re.fullmatch(r"Unpack\[(\w+)\]", str(parameter.annotation)):
            keywords = inspect.unwrap(function).__globals__[unpacked[1]].__annotations__
            parameters += [
                Parameter(name, Parameter.KEYWORD_ONLY, default=_Text("...")) for name in keywords
            ]
        elif parameter.name != "self":
            default = _default(parameter.default)
            parameters.append(parameter.replace(annotation=Parameter.empty, default=default))
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return f"{'async def' if is_async else 'def'} {inspect.Signature(parameters)}"


class _Text(str):
    __repr__ = str.__str__


def _default(value):
    if value is Parameter.empty:
        return value
    if isinstance(value, enum.Enum):
        return _Text(f"{type(value).__name__}.{value.name}")
    if inspect.isclass(value):
        return _Text(value.__name__)
    return _Text("..." if repr(value).startswith("<") else repr(value))


def _is_compatible(old, new):
    if old == "attribute":
        return new == old or new.startswith("= ")
    if old.partition("(")[0] != new.partition("(")[0] or not old.startswith(("def", "async")):
        return old == new
    return _takes_every_call(_arguments(old), _arguments(new))


def _arguments(signature):
    return ast.parse(f"def f({signature.partition('(')[2]}: ...").body[0].args


def _takes_every_call(old, new):
    """Whether each call that suited the old arguments means the same with the new."""
    before, after = _by_name(old), _by_name(new)
    for name, (position, default) in before.items():
        if name not in after:
            return False
        if position not in (None, after[name][0]) or default not in (None, after[name][1]):
            return False
    return (
        all(default is not None for name, (_, default) in after.items() if name not in before)
        and len(new.posonlyargs) <= len(old.posonlyargs)
        and (not old.vararg or (new.vararg and len(new.args) == len(old.args)))
        and (not old.kwarg or new.kwarg)
    )


def _by_name(arguments):
    """The position and the default of each named argument, either of which may be ``None``."""
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    positions = [*range(len(positional)), *[None] * len(arguments.kwonlyargs)]
    return {
        argument.arg: (position, default and ast.unparse(default))
        for argument, position, default in zip(
            positional + arguments.kwonlyargs,
            positions,
            defaults + arguments.kw_defaults,
            strict=True,
        )
    }
