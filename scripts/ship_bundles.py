"""Turn built bundles into the slim ones that the package carries. Nothing is trained.

    python scripts/ship_bundles.py ID...

An ID is a suite, a built-in name whose build is under TDAHUB_HOME, or the folder of such a build.
A bundle that is shipped already keeps its fingerprint and its results, and takes only its card's
present description and credit, and its build's audit. If its recipe has changed, it is replaced.
"""

import argparse
import lzma
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from tdahub.benchmarks.build.hub_card import hub_card
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.registry import recipe_differences, task_for
from tdahub.benchmarks.core.rows import SPLITS, Draw, Queries
from tdahub.benchmarks.core.verdict import save_verdict, saved_verdict, shipped_verdict
from tdahub.benchmarks.loader import load
from tdahub.benchmarks.location import Located
from tdahub.benchmarks.tasks.causal.stored_subsets import SUBSETS
from tdahub.config import settings
from tdahub.config.builtin import builtin_cards, builtin_folder, expand_suites
from tdahub.config.card import Card, load_card
from tdahub.config.documents import read_yaml, to_yaml
from tdahub.metrics.truth import SubsetTruth
from tdahub.models.readers import TOKENIZER
from tdahub.store import bundle as layout
from tdahub.store import catalog
from tdahub.store.bundle import Bundle, credited, finish_bundle, open_bundle, write_json
from tdahub.store.disk import write_bytes, write_text
from tdahub.store.manifest import FROZEN, MANIFEST, SLIM, read_manifest
from tdahub.store.tensors import (
    frozen_hash,
    load_tensors,
    save_checkpoint,
    save_tensors,
    stored_rate,
)

DESCRIBING = ("description", "license")


def slimmed(built: LoadedBenchmark, folder: Path) -> Bundle:
    """Write `built` to `folder` without rows, labels, a vocabulary, frozen weights and logits."""
    bundle, left_out = built.bundle, (FROZEN, f"{layout.MODEL}/{TOKENIZER}", layout.AUDIT)
    for name in bundle.manifest.files:
        if name not in left_out and not name.startswith(("data/", "results")):
            write_bytes(folder / name, bundle.file(name).read_bytes())
    for path in bundle.checkpoints if built.architecture.transformer else ():
        if not frozen_hash(path):
            target = folder / layout.CHECKPOINTS / path.name
            save_checkpoint(target, built.model(path), stored_rate(path), frozen_once=True)
    (folder / FROZEN).unlink(missing_ok=True)
    truth = load_tensors(bundle.file(layout.TRUTH))
    if torch.equal(truth["targets"], built.data.pool.labels):
        del truth["targets"]
    save_tensors(folder / layout.TRUTH, truth)
    if SUBSETS in bundle.manifest.files:
        save_tensors(folder / SUBSETS, vars(built.ground_truth(whole_pool(built))))
    entries = bundle.read_json(layout.DATA).items()
    write_json(folder / layout.DATA, {role: {"revision": None} | entry for role, entry in entries})
    write_json(folder / SLIM, {"built": bundle.fingerprint})
    slim = described(folder, built.card)
    require_the_same(built, load(Located(slim)))
    return slim


def whole_pool(bench: LoadedBenchmark) -> Queries:
    pool = bench.data.pool
    inputs, answers = pool.take(ids := torch.arange(len(pool)))
    targets = answers if pool.per_token else bench.truth["targets"]
    return Queries(ids, inputs, targets, pool.labels, Draw(None))


def require_the_same(built: LoadedBenchmark, slim: LoadedBenchmark) -> None:
    """Stop unless the two have the same rows, weights, queries and truth, bit for bit."""
    assert built.data.train.content_hash() == slim.data.train.content_hash()
    for old, new in zip(built.bundle.checkpoints, slim.bundle.checkpoints, strict=True):
        states = built.model(old).state_dict(), slim.model(new).state_dict()
        torch.testing.assert_close(*states, rtol=0, atol=0)
    for split in SPLITS:
        old, new = (bench.queries(Draw(None, split=split)) for bench in (built, slim))
        torch.testing.assert_close(old.tensors(), new.tensors(), rtol=0, atol=0)
        if SUBSETS in built.bundle.manifest.files:
            truths: list[SubsetTruth] = [built.ground_truth(old), slim.ground_truth(new)]
            torch.testing.assert_close(*map(vars, truths), rtol=0, atol=0)


def described(folder: Path, card: Card) -> Bundle:
    """Finish the slim bundle in `folder` with what `card` says of it, which no hash covers."""
    stored = read_yaml(folder / layout.CONFIG) | {key: getattr(card, key) for key in DESCRIBING}
    write_text(folder / layout.CONFIG, to_yaml({k: v for k, v in stored.items() if v is not None}))
    finish_bundle(folder)
    bundle = open_bundle(folder)
    facts = bundle.read_json(layout.DATA), bundle.read_json(layout.EVIDENCE)
    finish_bundle(folder, lambda fingerprint: hub_card(task_for(bundle.card), fingerprint, *facts))
    return credited(open_bundle(folder), card)


def pack(folder: Path) -> None:
    """Make the catalog hold the bundle in `folder`, and no file that no bundle needs."""
    manifest, name = read_manifest(folder), open_bundle(folder).card.id
    places = catalog.packed_files(name, manifest)
    for file, place in places.items():
        content = (folder / file).read_bytes()
        if place.parent.name == catalog.TENSORS:
            if not place.is_file():  # Its name is its hash.
                write_bytes(place, lzma.compress(content))
        elif not place.is_file() or place.read_bytes() != content:
            write_bytes(place, content)
    needed = {
        place
        for each in catalog.shipped_names()
        for place in catalog.packed_files(each, read_manifest(catalog.CATALOG / each)).values()
    }
    for part in (name, catalog.TENSORS):
        for path in {*(catalog.CATALOG / part).rglob("*")} - needed:
            if path.is_file():
                path.unlink()


def has_recipe(bundle: Bundle, card: Card) -> bool:
    return set(recipe_differences(card, bundle.card)) <= set(DESCRIBING)


def find_build(card: Card) -> Bundle | None:
    """Return a whole build of `card` under TDAHUB_HOME, which may have had another description."""
    others = sorted(settings.home().glob(f"benchmarks/*/{card.id}"))
    folders = [path for path in [builtin_folder(card.id), *others] if (path / MANIFEST).is_file()]
    bundles = (open_bundle(path) for path in folders if not (path / SLIM).is_file())
    return next((bundle for bundle in bundles if has_recipe(bundle, card)), None)


def ship(given: str, scratch: Path) -> str:
    """Ship a built-in name or a build's folder, and say what was done."""
    build = None if given in builtin_cards() else open_bundle(Path(given))
    card = load_card(builtin_cards()[build.card.id if build else given])
    build = build or find_build(card)
    slim = catalog.unpacked(card.id, scratch) if card.id in catalog.shipped_names() else None
    if is_kept := slim and has_recipe(slim, card):
        slim = described(slim.path, card)
    elif build and has_recipe(build, card):
        built = load(Located(build))
        described_as = built.card.model_copy(update={key: getattr(card, key) for key in DESCRIBING})
        slim = credited(slimmed(replace(built, card=described_as), scratch / card.id), card)
    else:
        raise SystemExit(f"There is no build of the present {card.id}. Run tdahub build {card.id}.")
    # The audit of the build is one of the same weights, rows and truth.
    verdicts = [build and saved_verdict(build), shipped_verdict(card)]
    origin = slim.read_json(SLIM)["built"]
    if verdict := next((each for each in verdicts if each and each.fingerprint == origin), None):
        save_verdict(slim, verdict.model_copy(update={"fingerprint": slim.fingerprint}))
    pack(slim.path)
    size = sum(entry.size for entry in read_manifest(slim.path).files.values())
    state, audit = "kept" if is_kept else "shipped", saved_verdict(slim)
    return (
        f"{card.id}: {state}, {slim.fingerprint[:12]}, {size / 1e6:.2f} MB, "
        f"{f'{audit.word} its audit' if audit else 'no audit'}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("ids", nargs="+", metavar="ID")
    for each in expand_suites(parser.parse_args().ids):
        with tempfile.TemporaryDirectory() as folder:
            print(ship(each, Path(folder)), flush=True)
