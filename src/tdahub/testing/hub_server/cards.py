"""The metadata of a repo's README, and what the Hub refuses in it."""

import re
from typing import Any

import yaml

from tdahub.testing.hub_server.protocol import Refusal, Request, Response, route

LICENSES = """
afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m
bigscience-bloom-rail-1.0 bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear
bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0
cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0
cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0 cdla-permissive-2.0 cdla-sharing-1.0
creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 eupl-1.2
fair-noncommercial-research-license gemma gfdl gpl gpl-2.0 gpl-3.0 grok2-community h-research
intel-research isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3 llama4
lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1 openmdw-1.0 openmdw-1.1 openrail openrail++
osl-3.0 other pddl postgresql unknown unlicense wtfpl zlib
""".split()  # noqa: SIM905


def card_metadata(readme: str) -> Any:
    front = re.match(r"\s*---\r?\n(.*?)\r?\n---", readme, re.DOTALL)
    return (yaml.safe_load(front[1]) if front else None) or {}


def check_card(readme: str) -> None:
    if fault := _fault(readme):
        raise Refusal(400, fault, errors=[{"message": fault}])


@route("POST", "/api/validate-yaml")
def validate_yaml(hub: object, request: Request) -> Any:
    readme = request.json()["content"]
    if request.headers["Accept"] == "text/plain" and (fault := _fault(readme)):
        return Response(400, f"- Error: {fault}".encode())
    check_card(readme)
    return {"errors": [], "warnings": []}


def _fault(readme: str) -> str | None:
    try:
        card = card_metadata(readme)
    except yaml.YAMLError:
        card = None
    if not isinstance(card, dict):
        return "the metadata must be a YAML mapping"
    if not isinstance(card.get("tags", []), list):
        return '"tags" must be an array'
    given = card.get("license", [])
    if any(name not in LICENSES for name in (given if isinstance(given, list) else [given])):
        return f'"license" must be one of [{", ".join(LICENSES)}]'
    return None
