"""A copy of a user's model that never calls back into the original."""

import copy
import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, wraps
from itertools import chain
from logging import Logger
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tdahub.errors import ConfigError

Model = TypeVar("Model", bound=nn.Module)


def isolated(model: Model, shared: Iterable[Tensor] = ()) -> Model:
    """Return a deep copy, in which wrapped methods and hooks act on the copy.

    `copy.deepcopy` shares functions, so one that names the model still runs the original's weights.
    Here it is made anew, and a compiled one runs uncompiled. Kept activations lose their graph.
    The `shared` parameters are new objects on the same memory, so nothing may write to them.
    """
    seen, bound = _reachable(model)
    functions = _functions(seen, bound)
    memo: dict[int, Any] = {key: _unfilled(function) for key, function in functions.items()}
    # An embedding with a max_norm rewrites its weight as it runs.
    written = {p for m in model.modules() if getattr(m, "max_norm", None) for p in m.parameters()}
    for weight in set(shared) - written:
        if type(weight) is nn.Parameter and not weight.is_inference():
            memo[id(weight)] = nn.Parameter(weight.detach(), weight.requires_grad)
    try:
        with _Detaching():
            twin = copy.deepcopy(model, memo)
            # What only a function names, such as a logger or a data set, stays shared.
            memo = {key: value for key, value in seen.items() if key not in bound} | memo
            for key, function in functions.items():
                _fill(memo[key], function, memo)
    except Exception as error:  # of the user's own classes
        raise ConfigError(
            f"The model cannot be copied ({type(error).__name__}: {error}). Remove that attribute "
            "or hook, or load the model's state_dict into a new instance and pass that."
        ) from error
    return twin


class _Detaching(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _reachable(model: nn.Module) -> tuple[dict[int, Any], set[int]]:
    """Return all that `model` refers to, by id, and the ids of what leads back to a part of it."""
    seen: dict[int, Any] = {id(model): model}
    holders, pending = defaultdict(list), [model]
    while pending:
        holder = pending.pop()
        for value in _referents(holder):
            holders[id(value)].append(id(holder))
            if id(value) not in seen:
                seen[id(value)] = value
                pending.append(value)
    bound: set[int] = set()
    stores = (x for m in model.modules() for x in vars(m).values() if isinstance(x, dict | list))
    found = set(map(id, chain(model.modules(), model.parameters(), model.buffers(), stores)))
    while found:
        bound |= found
        found = {holder for key in found for holder in holders[key]} - bound
    return seen, bound & seen.keys()


def _referents(value: Any) -> list[Any]:
    kind = type(value)  # a proxy's isinstance may run code
    if kind is FunctionType:
        value = _uncompiled(value)
        cells = [x for cell in value.__closure__ or () for x in gc.get_referents(cell)]
        return [*cells, *_globals(value).values(), value.__defaults__, value.__kwdefaults__]
    opaque = issubclass(kind, type | ModuleType | FrameType | Tensor | Logger)
    return [] if opaque else gc.get_referents(value)


def _functions(seen: dict[int, Any], bound: set[int]) -> dict[int, Any]:
    """Return, by id, the functions to make anew. A deep copy shares a method's function too."""
    functions = {}
    for key in bound:
        if type(value := seen[key]) is FunctionType:
            functions[key] = _uncompiled(value)
        elif type(value) is MethodType and id(value.__func__) in bound:
            functions[key] = _calling(partial(value.__func__, value.__self__))
    return functions


def _uncompiled(function: Any) -> Any:
    compiled = function.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return (
        _calling(function.__wrapped__) if compiled and "__wrapped__" in vars(function) else function
    )


def _calling(target: Any) -> Any:
    return wraps(target)(lambda *args, **kwargs: target(*args, **kwargs))


def _globals(function: FunctionType) -> dict[str, Any]:
    """Return the globals that `function` names. In a notebook, the model is one."""

    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from names(inner)

    scope = function.__globals__
    return {name: scope[name] for name in names(function.__code__) if name in scope}


def _unfilled(function: FunctionType) -> FunctionType:
    """Return a function of the same code, which the copy can hold before it is whole."""
    cells = tuple(CellType() for _ in function.__closure__ or ())
    return FunctionType(function.__code__, dict(function.__globals__), closure=cells)


def _fill(new: FunctionType, old: FunctionType, memo: dict[int, Any]) -> None:
    copied = partial(copy.deepcopy, memo=memo)
    for ours, theirs in zip(new.__closure__ or (), old.__closure__ or (), strict=True):
        for value in gc.get_referents(theirs):  # none, if the variable is not set yet
            ours.cell_contents = copied(value)
    new.__globals__.update({name: copied(value) for name, value in _globals(old).items()})
    new.__defaults__, new.__kwdefaults__ = copied(old.__defaults__), copied(old.__kwdefaults__)
    if hasattr(old, "__wrapped__"):  # which gives the signature
        vars(new)["__wrapped__"] = copied(old.__wrapped__)
