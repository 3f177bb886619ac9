"""Imports what a config's `target` names. Child processes use this too, so it imports little."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any


def load_target(target: str, folder: Path) -> Any:
    """`target` is `/path/file.py:name` or `package.module:name`. Modules in `folder` can be imported."""
    source, _, name = target.rpartition(":")
    is_file = source.endswith(".py")
    for place in (folder, Path(source).parent) if is_file else (folder,):
        if str(place) not in sys.path:
            sys.path.append(str(place))  # last, so that a user's math.py hides nothing
    module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    return functools.reduce(getattr, name.split("."), module)


def load_function(target: str, folder: Path, options: Mapping[str, Any]) -> Callable[..., Any]:
    """`options` go to a class's constructor, or to each call of a function."""
    loaded = load_target(target, folder)
    if inspect.isclass(loaded):
        loaded = loaded(**options)
    elif options and callable(loaded):
        inspect.signature(loaded).bind_partial(**options)
        loaded = functools.partial(loaded, **options)
    if not callable(loaded):
        raise TypeError(f"{target} is not a function")
    function: Callable[..., Any] = loaded
    return function


def is_async(function: Callable[..., Any]) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, candidates))


def accepted_keywords(function: Callable[..., Any]) -> frozenset[str] | None:
    """The keywords that a function takes, or None if it takes any."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return None if takes_any else frozenset(parameters)


def only_accepted(arguments: dict[str, Any], accepted: frozenset[str] | None) -> dict[str, Any]:
    return arguments if accepted is None else {key: arguments[key] for key in arguments.keys() & accepted}


def _import_file(path: Path) -> ModuleType:
    """Each file is run once, under a name of its own: two folders can each hold a rewards.py."""
    path = path.resolve()
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    for module in (sys.modules.get(name), sys.modules.get(path.stem)):
        if module and Path(getattr(module, "__file__", None) or "").resolve() == path:
            return module
    # Under its plain name where that finds this file, so that a neighbour's `import` shares its state.
    found = None if path.stem in sys.modules or "." in path.stem else importlib.util.find_spec(path.stem)
    if found and found.origin and Path(found.origin).resolve() == path:
        return importlib.import_module(path.stem)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
