"""MkDocs hooks that add the pages outside docs/, and an API page for each public module."""

import inspect
import json
import runpy
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
# What the tests hold to be public is what the site describes.
PUBLIC = runpy.run_path(str(ROOT / "tests" / "public_api.py"))
TOP_PAGES = {"index.md": "README.md"} | {name: name for name in ("CHANGELOG.md", "CONTRIBUTING.md")}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {
        uri: (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        for uri, name in TOP_PAGES.items()
    }
    api = {
        f"api/{title.lower().replace(' ', '_')}.md": "\n\n".join([f"# {title}", *blocks])
        for title, blocks in api_pages().items()
    }
    for uri, text in (pages | api).items():
        files.append(File.generated(config, uri, content=text))
    [section] = (item for item in config.nav if "API" in item)
    section["API"] = list(api)
    return files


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
    if not (isinstance(value, type) and value in PUBLIC["PROMISED"]):
        return f"::: {path}"
    options = {"members": PUBLIC["PROMISED"][value].split(), "merge_init_into_class": False}
    return f"::: {path}\n    options: {json.dumps(options)}"
