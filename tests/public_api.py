"""The names that the manual shows, as lines of text. `python -m tests.public_api` adds new ones.

A name counts if a module with ``__all__`` exports it, and the README or a page has it as code.
Defaults may change, so the listing only says which arguments have one.
"""

import ast
import dis
import inspect
import re
import sys
from enum import Enum
from functools import cache
from importlib import import_module
from pathlib import Path

import typer

import tdahub
from tdahub.benchmarks import BenchmarkResult, Task, TaskArgs
from tdahub.benchmarks.core.rows import Queries, TaskData
from tdahub.benchmarks.core.stages import Built
from tdahub.cli import app
from tdahub.data.examples import Examples
from tdahub.data.table import Table
from tdahub.data.text.examples import TextExamples
from tdahub.evaluators.in_context import InContextModel
from tdahub.explainers.gallery import Gallery
from tdahub.leaderboard.review import Decision
from tdahub.leaderboard.submission import Receipt
from tdahub.training.fixed_run import Batch, State
from tdahub.training.trainer import Trainer

LISTING = Path(__file__).with_name("public_api.txt")
ROOT = LISTING.parents[1]
_WORD = r"--?[a-z][\w-]*|\w+"
_UNSPOKEN = re.compile(r"^returned\.\w+| is a .*")  # classes that a user never has to name
# Of these classes only some members are promised: the ones that the docs name.
PROMISED = {
    Task: "args args_type card choose ground_truth is_query metric_args name plant ranked "
    "sanity_check summary targets",
    TaskArgs: "",
    BenchmarkResult: "bench_id by cached caveats ci commit eval_seed expl_kwargs explainer "
    "fingerprint from_dict from_json higher_is_better labels max_eval_n metric models_trained "
    "n_queries per_query query_ids ranked reducer repeats repo_id seconds seconds_per_query seed "
    "setup_seconds split targets task to_dict to_json trials worst peak_bytes peak_gpu_bytes "
    "stored_bytes_per_row",
    Queries: "eval_seed ids inputs labels max_eval_n split targets",
    Built: "data truth",
    TaskData: "pool train",
    Table: "inputs labels texts",
    Examples: "labels transform_indices",
    TextExamples: "collate texts",
    InContextModel: "outcomes",
    Trainer: "replay step train",
    State: "moments steps weights",
    Batch: "lr rows",
    Gallery: "scores top",
}
# Users get these, and never import them.
RETURNED = (
    Receipt,
    Decision,
    *(cls for cls in PROMISED if cls not in (BenchmarkResult, Task, TaskArgs)),
)


def current(inherited=True):
    """Return name -> signature. Without `inherited`, leave out what another entry implies."""
    named = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in _public_modules()
        for name in sorted(module.__all__)
    }
    named |= {f"returned.{cls.__name__}": cls for cls in RETURNED}
    classes = {value for value in named.values() if isinstance(value, type)}
    api, seen = {}, set()
    for name, value in named.items():
        api[name] = "" if name.startswith("returned.") else _signature(value)
        if isinstance(value, type) and (inherited or value not in seen):
            seen.add(value)
            bases = sorted(classes & set(value.__mro__[1:]), key=lambda base: base.__name__)
            api |= {f"{name} is a {base.__name__}": "" for base in bases}
            implied = [] if inherited else [pair for b in bases for pair in _members(b).items()]
            own = (pair for pair in _members(value).items() if pair not in implied)
            api |= {f"{name}.{member}": signature for member, signature in own}
    return api | dict(_commands("tdahub", typer.main.get_command(app)))


def shown():
    """Return the part of `current` that the manual shows."""
    return {
        name: _shown_part(signature)
        for name, signature in current(inherited=False).items()
        if {*re.findall(_WORD, _UNSPOKEN.sub("", name))} <= _words_in_manual()
    }


def _shown_part(signature):
    """Leave out the optional keywords that no page has."""
    if not signature:
        return signature
    spec = ast.parse(f"def f{signature}: ...").body[0].args
    keywords = zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
    kept = [(key, value) for key, value in keywords if not value or key.arg in _words_in_manual()]
    spec.kwonlyargs, spec.kw_defaults = [key for key, _ in kept], [value for _, value in kept]
    return f"({ast.unparse(spec)})"


@cache
def _words_in_manual():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    text = "\n".join(
        page.read_text(encoding="utf-8") for page in pages if page.stem != "architecture"
    )
    code = re.findall(r"(?s)```.*?```|`[^`]+`", text)
    return {*re.findall(_WORD, " ".join(code))}


def listed():
    lines = (line.partition("(") for line in LISTING.read_text(encoding="utf-8").splitlines())
    return {name: bracket + rest for name, bracket, rest in lines}


def broken(old, new):
    """Return the entries of `old` whose users `new` would break."""
    return [
        f"{name}{signature} is {f'now {new[name]}' if name in new else 'gone'}"
        for name, signature in old.items()
        if name not in new or not _takes_every_call(signature, new[name])
    ]


def _takes_every_call(old, new):
    if not old or not new:
        return not old
    (places, defaults), (new_places, new_defaults) = _parameters(old), _parameters(new)
    return (
        new_places[: len(places)] == places
        and all(key in new_defaults for key in defaults)
        and all(new_defaults[key] for key in defaults if defaults[key])
        and all(new_defaults[key] for key in new_defaults.keys() - defaults.keys())
    )


def _parameters(signature):
    """Return the positional names in order, and every name's default: None if it is required."""
    spec = ast.parse(f"def f{signature}: ...").body[0].args
    places = [each.arg for each in (*spec.posonlyargs, *spec.args)]
    names = [*places, *(each.arg for each in spec.kwonlyargs)]
    values = [None] * (len(places) - len(spec.defaults)) + spec.defaults + spec.kw_defaults
    defaults = {name: v and ast.unparse(v) for name, v in zip(names, values, strict=True)}
    stars = {"*": spec.vararg, "**": spec.kwarg}
    return places, defaults | {star: star for star, taken in stars.items() if taken}


def _public_modules():
    root = Path(tdahub.__file__).parent
    names = (
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in root.rglob("*.py")
        if b"\n__all__ = " in path.read_bytes()
    )
    return [import_module(name) for name in sorted(names)]


def _members(cls):
    members = {}
    for owner in reversed(cls.__mro__):
        if not owner.__module__.startswith("tdahub"):
            continue
        # What other classes set on self is their own affair.
        if owner.__name__ in tdahub.__all__ or owner is Examples:
            steps = dis.get_instructions(owner.__init__)
            members |= {step.argval: "" for step in steps if step.opname == "STORE_ATTR"}
        members |= dict.fromkeys(inspect.get_annotations(owner), "")
        members |= {name: _signature(getattr(cls, name)) for name in vars(owner) if name[0] != "_"}
    members.pop("model_config", None)
    names = PROMISED[cls].split() if cls in PROMISED else sorted(members)
    return {name: members[name] for name in names if name[0] != "_"}


class _Code(str):
    __repr__ = str.__str__


_DEFAULT = _Code("...")


def _signature(value):
    if isinstance(value, type) and issubclass(value, Exception | Enum):
        return ""
    if isinstance(value, type) and issubclass(value, tdahub.Benchmark):
        return ""  # made by its class methods
    if not callable(value):
        return ""
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.default if each.default is each.empty else _DEFAULT,
        )
        for each in inspect.signature(value).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def _commands(name, command):
    def described(each):
        return each.name if each.required else f"{each.name}=..."

    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield f"$ {name}", f"({', '.join(map(described, arguments))})"
    for option in (each for each in command.params if each not in arguments):
        value = "value" if option.required else "value=..."
        for flag in (*option.opts, *option.secondary_opts):
            yield f"$ {name} {flag}", "()" if option.is_flag else f"({value})"
    for word, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(f"{name} {word}", subcommand)


if __name__ == "__main__":
    if faults := broken(listed(), current()):
        sys.exit("\n".join(["The listing is unchanged, as this would break users:", *faults]))
    # What an earlier manual showed stays promised, though the present one may leave it out.
    promised, now = listed(), shown()
    promised |= {name: now[name] for name in now if broken({name: now[name]}, promised)}
    lines = [f"{name}{signature}\n" for name, signature in promised.items()]
    LISTING.write_text("".join(lines), encoding="utf-8")
