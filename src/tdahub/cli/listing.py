"""``tdahub list``."""

from typing import Annotated

import typer

from tdahub.errors import ConfigError

Rows = list[tuple[str, ...]]


def listing(
    explainers: Annotated[bool, typer.Option("--explainers", help="List explainers.")] = False,
    metrics: Annotated[bool, typer.Option("--metrics", help="List metrics.")] = False,
    hub: Annotated[bool, typer.Option("--hub", help="List benchmarks on the Hub.")] = False,
) -> None:
    """List the built-in benchmarks and suites."""
    if explainers + metrics + hub > 1:
        raise ConfigError("Give only one of --explainers, --metrics and --hub.")
    rows = (_explainers if explainers else _metrics if metrics else _hub if hub else _builtin)()
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _builtin() -> Rows:
    from tdahub.config import settings
    from tdahub.config.builtin import builtin_cards, builtin_suites, is_built
    from tdahub.config.documents import read_yaml

    rows: Rows = [("benchmark", "state", "description")]
    for name, path in builtin_cards().items():
        card = read_yaml(path)
        if settings.namespace():
            state = f"in {settings.namespace()}"
        elif is_built(name):
            state = "built"
        else:
            state = "not built" if card.get("auto_build", True) else "needs build"
        rows.append((name, state, " ".join(card.get("description", "").split())))
    return rows + [(name, "suite", ", ".join(ids)) for name, ids in builtin_suites().items()]


def _explainers() -> Rows:
    from tdahub.explainers.registry import explainer_names

    return [(name,) for name in explainer_names()]


def _metrics() -> Rows:
    from tdahub.metrics.registry import describe_metrics

    rows: Rows = [("metric", "kind", "runs on", "summary")]
    for metric in describe_metrics():
        tasks = [
            f"{task} (official)" if task in metric["official_for"] else task
            for task in metric["tasks"]
        ]
        rows.append(
            (metric["name"], metric["kind"], ", ".join(tasks) or "request", metric["summary"])
        )
    return rows


def _hub() -> Rows:
    from tdahub.benchmarks.publish.publishing import published_benchmarks
    from tdahub.config import settings

    found = published_benchmarks(settings.namespace())
    repos: Rows = [(name, "private" if private else "public") for name, private in found.items()]
    return [("repo", "access"), *repos]
