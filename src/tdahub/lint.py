"""Find registered metrics that no test runs. Code is read, never imported."""

import ast
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tdahub.errors import ConfigError

HELPER_MODULE = "tdahub.testing"
# That module also checks explainers and serves a Hub; importing those tests no metric.
_METRIC_HELPERS = {"run_metrics", "assert_agreeing_repeats_change_nothing", "metrics", "*"}
_IMPORTERS = {"import_module", "importorskip", "__import__"}
_SUPPRESSION = re.compile(r"#\s*tdahub-lint:\s*ignore\b(?P<reason>[^#]*)")


class PythonFile:
    """One Python file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with tokenize.open(path) as file:
                self.lines = file.readlines()
            self.nodes = list(ast.walk(ast.parse("".join(self.lines), str(path))))
        except (OSError, SyntaxError, ValueError) as error:
            raise ConfigError(f"Cannot read {path} as Python: {error}. Fix the file.") from error

    @cached_property
    def imports(self) -> list[tuple[str, str]]:
        """``(local name, absolute dotted name)`` for every import, wherever it stands."""
        found = []
        for node in self.nodes:
            if isinstance(node, ast.Import):
                found += [(alias.asname or alias.name, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                # A relative import is named by its folders, as only the end of a name is matched.
                package = self.path.resolve().parts[: -node.level] if node.level else ()
                module = [*package, *filter(None, [node.module])]
                found += [
                    (alias.asname or alias.name, ".".join([*module, alias.name]))
                    for alias in node.names
                ]
        return found

    def resolve(self, node: ast.AST) -> str:
        """Return the dotted name that an expression stands for, or "" if it is no name."""
        if isinstance(node, ast.Attribute):
            return f"{self.resolve(node.value)}.{node.attr}"
        if isinstance(node, ast.Name):
            return dict(self.imports).get(node.id, node.id)
        return ""


def python_files(root: Path) -> Iterator[Path]:
    """Yield `root` if it is a file, else the Python files under it, less hidden and installed."""
    if not root.exists():
        raise ConfigError(f"{root} does not exist. Give a folder of Python files, or one file.")
    if root.is_file():
        yield root
        return
    for path in sorted(root.rglob("*.py")):
        parts = path.relative_to(root).parts
        if not any(part.startswith(".") or part == "site-packages" for part in parts):
            yield path


def imports_helpers(source: PythonFile, module: str) -> bool:
    """Say whether `source` reaches `module` by a statement, an attribute or an import call."""
    names = [dotted for _, dotted in source.imports]
    inner = {id(node.value) for node in source.nodes if isinstance(node, ast.Attribute)}
    for node in source.nodes:
        if isinstance(node, ast.Attribute) and id(node) not in inner:
            names.append(source.resolve(node))
        elif (
            isinstance(node, ast.Call)
            and source.resolve(node.func).rpartition(".")[2] in _IMPORTERS
        ):
            names += [str(arg.value) for arg in node.args if isinstance(arg, ast.Constant)]
    return any(_is_helper(name, module) for name in names)


def _is_helper(dotted: str, module: str) -> bool:
    # Test folders are often no packages, so a file's own helper has no one absolute name.
    _, found, rest = f".{dotted}.".partition(f".{module}.")
    member = rest.partition(".")[0]
    return bool(found) and (module != HELPER_MODULE or not member or member in _METRIC_HELPERS)


def code_text(source: PythonFile) -> str:
    """Return the names and strings of `source`, a line each, without comments or docstrings."""
    prose = {id(node.value) for node in source.nodes if isinstance(node, ast.Expr)}
    words = []
    for node in source.nodes:
        match node:
            case ast.Name(id=word) | ast.Attribute(attr=word) | ast.keyword(arg=str(word)):
                words.append(word)
            case ast.alias(name=word):
                words.append(word)
            case ast.Constant(value=str(word)) if id(node) not in prose:
                words.append(word)
    return "\n".join(words)


def has_word(text: str, word: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text) is not None


@dataclass(frozen=True)
class Registration:
    """A registered metric. `reason` is None with no suppression comment, "" with a bare one."""

    path: Path
    line: int
    class_name: str
    name: str | None
    reason: str | None


def registrations(source: PythonFile) -> Iterator[Registration]:
    """Yield the classes that are decorated with `register_metric`, or passed to it."""
    classes = {node.name: node for node in source.nodes if isinstance(node, ast.ClassDef)}
    for node in source.nodes:
        if isinstance(node, ast.ClassDef):
            if any(_registers(source, decorator) for decorator in node.decorator_list):
                reason = _reason(source, node.decorator_list[0].lineno, node.lineno)
                name = _declared_name(source, node)
                yield Registration(source.path, node.lineno, node.name, name, reason)
        elif isinstance(node, ast.Call) and node.args and _registers(source, node.func):
            module, _, class_name = source.resolve(node.args[0]).rpartition(".")
            # An import given to the first call is a task; a variable's class is not known here.
            if class_name in classes or (module and isinstance(node.func, ast.Call)):
                reason = _reason(source, node.lineno, node.end_lineno or node.lineno)
                defined = classes.get(class_name)
                name = _declared_name(source, defined) if defined else None
                yield Registration(source.path, node.lineno, class_name, name, reason)


def _registers(source: PythonFile, node: ast.expr) -> bool:
    function = node.func if isinstance(node, ast.Call) else node
    return source.resolve(function).rpartition(".")[2] == "register_metric"


def _declared_name(source: PythonFile, metric: ast.ClassDef) -> str | None:
    value = _assigned(metric, "name")
    if isinstance(value, ast.Name):
        value = _assigned(source.nodes[0], value.id)
    return value.value if isinstance(value, ast.Constant) and isinstance(value.value, str) else None


def _assigned(scope: ast.AST, name: str) -> ast.expr | None:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(target, ast.Name) and target.id == name for target in targets):
                return node.value
    return None


def _reason(source: PythonFile, first: int, last: int) -> str | None:
    """Read a suppression comment on these lines, or alone on the line above them."""
    above = [line for line in source.lines[: first - 1][-1:] if line.lstrip().startswith("#")]
    for line in [*above, *source.lines[first - 1 : last]]:
        if match := _SUPPRESSION.search(line):
            return match["reason"].strip() if re.search(r"\w", match["reason"]) else ""
    return None


def find_untested(
    src: Path, tests: Path, helper_module: str
) -> tuple[list[Registration], list[str]]:
    """Return the metrics registered under `src`, and one ``path:line: message`` for each fault."""
    test_files = list(python_files(tests))
    skipped = {path.resolve() for path in test_files}
    files = [path for path in python_files(src) if path.resolve() not in skipped]
    if not files:
        raise ConfigError(
            f"{src} holds no Python file outside {tests}. Give the folder that defines the metrics."
        )
    metrics = [metric for path in files for metric in registrations(PythonFile(path))]
    metrics.sort(key=lambda metric: (metric.path, metric.line))
    tested = "\n".join(
        code_text(test)
        for test in map(PythonFile, test_files)
        if imports_helpers(test, helper_module)
    )
    faults = []
    for metric in metrics:
        where = f"{metric.path}:{metric.line}: {metric.class_name}"
        where += f" ({metric.name})" if metric.name else ""
        words = filter(None, [metric.class_name, metric.name])
        if metric.reason == "":
            faults.append(f"{where}: give a reason, as in '# tdahub-lint: ignore -- needs a GPU'")
        elif metric.reason is None and not any(has_word(tested, word) for word in words):
            faults.append(
                f"{where} is named by no test that imports the helpers of {helper_module}"
            )
    return metrics, faults
