"""MkDocs hooks: the pages outside docs/, the leaderboard, the API pages, and links to those."""

import inspect
import json
import re
import runpy
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, cached_property
from html import escape
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from tdahub.benchmarks.evaluate.stored_results import stored_comparison
from tdahub.config.builtin import builtin_suites
from tdahub.results.comparison import SuiteComparison
from tdahub.results.pages import to_html
from tdahub.results.tables import overview_table
from tdahub.store.catalog import shipped_names, unpacked

ROOT = Path(__file__).resolve().parents[1]
# What the tests hold to be public is what the site describes.
PUBLIC = runpy.run_path(str(ROOT / "tests" / "public_api.py"))
TOP_PAGES = {"index.md": "README.md"} | {name: name for name in ("CHANGELOG.md", "CONTRIBUTING.md")}
# What the manual calls an instance.
INSTANCES = {"bench": "Benchmark", "board": "Leaderboard", "result": "BenchmarkResult"}
# A heading, which says whose description follows; code that must stay as it is; or a name.
PARTS = re.compile(
    r'<h\d id="(?P<heading>[^"]+)".*?</h\d>|<(?P<tag>a|autoref|b|pre)\b.*?</(?P=tag)>'
    r"|<code>(?P<name>[\w.]+)(\(.*?\))?</code>",
    re.DOTALL,
)
LEADERBOARD = """\
# Leaderboard

These are the results that are stored with the [core suites](reference/audits.md). Everyone loads
the very same benchmarks, so a method of your own can join any of these tables. Only yours is run.

```bash
tdahub results digits_core
tdahub evaluate digits_core -e mine:Mine --with-results
```

Rows are in the order of their [mean place](reference/scores.md#the-overall-standing), where lower
is better. † marks a trivial score, ‡ a caveat, and # a rank. A tuned row has the best arguments on
a tune split. `tdahub cite SUITE` prints the papers of the data, the tasks and the methods. Scores
under an id that [quanda also has](reference/quanda.md) do not compare with quanda's."""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {
        uri: (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        for uri, name in TOP_PAGES.items()
    }
    pages["leaderboard.md"] = "\n\n".join([LEADERBOARD, *map(suite_section, builtin_suites())])
    api = {
        f"api/{title.lower().replace(' ', '_')}.md": "\n\n".join([f"# {title}", *blocks])
        for title, blocks in api_pages().items()
    }
    for uri, text in (pages | api).items():
        files.append(File.generated(config, uri, content=text))
    [section] = (item for item in config.nav if "API" in item)
    section["API"] = list(api)
    return files


def suite_section(suite: str) -> str:
    """Return a suite's table, from the results in the package. Nothing is run or downloaded."""
    names = [name for name in builtin_suites()[suite] if name in shipped_names()]
    held = {name: [stored_comparison(unpacked(name))] for name in names}
    columns = [each for each in SuiteComparison(held)._columns.values() if each.runs]
    if not columns:
        return f"## {suite}\n\nNo results are stored yet."
    table = overview_table(columns)
    notes = "".join(f"<li>{escape(note)}</li>" for note in table.notes)
    return (
        f'## {suite}\n\n<div class="standings">{to_html(replace(table, notes=[]))}</div>\n\n'
        f"<details><summary>Scores, arguments, refusals and fingerprints</summary>"
        f"<ul>{notes}</ul></details>"
    )


def on_page_markdown(markdown: str, page: Page, **_: object) -> None:
    """Let a search for a name or a term find its definition first."""
    if page.file.src_uri.startswith(("api/", "reference/glossary")):
        page.meta["search"] = {"boost": 3}


def on_page_content(html: str, **_: object) -> str:
    """Link each name in code to its description, and put its class in a member's heading."""
    owner, arguments = "", set()

    def rewritten(part: re.Match) -> str:
        nonlocal owner, arguments
        if heading := part["heading"]:
            name, value = next(
                ((n, v) for n, (p, v) in names().items() if p == heading), ("", None)
            )
            owner, _, member = name.partition(".")
            arguments = {*inspect.signature(value).parameters} if is_function(value) else set()
            return part[0].replace(f'-name">{member}<', f'-name">{name}<')
        if not part["name"] or part["name"] in arguments:
            return part[0]
        first, dot, rest = part["name"].partition(".")
        name = INSTANCES.get(first, first) + dot + rest if dot else first
        # An attribute's name, such as `model`, is too often an argument's as well.
        if is_function(names().get(f"{owner}.{name}", ("", None))[1]):
            name = f"{owner}.{name}"
        if name not in names() or name == owner:
            return part[0]
        return f'<autoref identifier="{names()[name][0]}" optional>{part[0]}</autoref>'

    return PARTS.sub(rewritten, html)


def is_function(value: object) -> bool:
    return inspect.isfunction(value) or inspect.ismethod(value)


@cache
def names() -> dict[str, tuple[str, object]]:
    """Return the path and the value of each public name, such as ``Benchmark.evaluate``."""
    found = {cls.__name__: (defined_at(cls, ""), cls) for cls in PUBLIC["RETURNED"]}
    for module in PUBLIC["_public_modules"]():
        for name in module.__all__:
            value = getattr(module, name)
            found.setdefault(name, (defined_at(value, f"{module.__name__}.{name}"), value))
    for name, (path, cls) in list(found.items()):
        for member in PUBLIC["_members"](cls) if isinstance(cls, type) else ():
            found[f"{name}.{member}"] = f"{path}.{member}", getattr(cls, member, None)
    return found


def api_pages() -> dict[str, list[str]]:
    """Describe each object once. A later module that exports it too links to that place."""
    pages, described = {}, set()
    for module in PUBLIC["_public_modules"]():
        exports = {name: getattr(module, name) for name in sorted(module.__all__)}
        paths = {
            name: defined_at(value, f"{module.__name__}.{name}") for name, value in exports.items()
        }
        links = [f"[`{name}`][{path}]" for name, path in paths.items() if path in described]
        blocks = [
            directive(path, exports[name]) for name, path in paths.items() if path not in described
        ]
        also = [f"This module also exports {', '.join(links)}."] if links else []
        pages[module.__name__] = also + blocks
        described.update(paths.values())
    returned = [directive(f"{cls.__module__}.{cls.__name__}", cls) for cls in PUBLIC["RETURNED"]]
    return pages | {"Returned objects": ["You get these, and never import them.", *returned]}


def defined_at(value: object, exported_at: str) -> str:
    """mkdocstrings reads the source, where it cannot follow an export that loads lazily."""
    if inspect.isclass(value) or inspect.isfunction(value):
        return f"{value.__module__}.{value.__name__}"
    return exported_at


def directive(path: str, value: object) -> str:
    """Return a block for mkdocstrings, with only the members that are promised."""
    if not isinstance(value, type):
        return f"::: {path}"

    def described(members: Iterable[str]) -> list[str]:
        """Keep the methods and properties with a docstring. The class describes the others."""
        found = {name: getattr(value, name, None) for name in members if name[0] != "_"}
        kinds = (property, cached_property)
        own = {n: each for n, each in found.items() if is_function(each) or isinstance(each, kinds)}
        return [name for name, each in own.items() if each.__doc__]

    # A private base has no entry of its own.
    private = [base for base in value.__mro__ if base.__name__.startswith("_")]
    options = {
        "inherited_members": described(name for base in private for name in vars(base)),
        "show_bases": any(base.__name__ in names() for base in value.__bases__),
    }
    if value in PUBLIC["PROMISED"]:
        members = described(PUBLIC["PROMISED"][value].split())
        options |= {"members": members, "merge_init_into_class": False}
    return f"::: {path}\n    options: {json.dumps(options)}"
