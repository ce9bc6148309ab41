"""What a submission must be. `submit` asks the same of it as `review` will."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError, safe_open

from tdahub.errors import IntegrityError
from tdahub.leaderboard.formats import (
    ENTRY,
    SCORES,
    Accepted,
    Board,
    Description,
    NewerFormat,
    Pin,
    Refusal,
    Submission,
)
from tdahub.leaderboard.pins import other_version
from tdahub.leaderboard.place import Proposal
from tdahub.metrics.blocks import check_shape

Entries = Mapping[str, Accepted]  # by folder
_NO_CLAIMS = "Scores are recomputed by review, never claimed."


def inspect(proposal: Proposal, author: str, board: Board, entries: Entries) -> Submission:
    """Return what a pull request submits. Only its description is read, none of its tensors."""
    folder, tree = _only_folder(proposal), proposal.tree
    _check_owner(folder, author, entries)
    if f"{folder}/{ENTRY}" not in tree.sizes:
        raise Refusal(f"{folder} has no {ENTRY}. Make the pull request with `tdahub submit`.")
    try:
        submission = tree.read(f"{folder}/{ENTRY}", Submission)
    except NewerFormat:
        raise
    except IntegrityError as error:
        claimed = "unknown key 'score" in str(error)
        raise Refusal(f"{error} {_NO_CLAIMS}" if claimed else str(error)) from None
    if submission.folder != folder:
        raise Refusal(f"An entry named {submission.name!r} belongs in {submission.folder}.")
    check_name(submission, author, entries)
    if strays := sorted((tree.sizes.keys() & proposal.changed) - set(submission.files)):
        raise Refusal(
            f"{strays[0]} does not belong in an entry, which holds {ENTRY} and the .safetensors "
            f"files that it lists. Nothing else is ever loaded. {_NO_CLAIMS}"
        )
    for bench_id, part in submission.attributions.items():
        name, pin = submission.file(bench_id), board.pins.get(bench_id)
        if pin is None:
            raise Refusal(f"{bench_id} is not on this board.")
        if part.fingerprint != pin.fingerprint:
            raise Refusal(other_version(pin, part.fingerprint, name))
        if name not in tree.sizes:
            raise Refusal(f"{ENTRY} lists {bench_id}, but {name} is missing.")
        if tree.sizes[name] > pin.max_bytes:
            raise Refusal(
                f"{name} has {tree.sizes[name]:,} bytes, over the limit of {pin.max_bytes:,}."
            )
    return submission


def _only_folder(proposal: Proposal) -> str:
    folders = set()
    for name in sorted(proposal.changed):
        parts = PurePosixPath(name).parts
        if parts[0] != "entries" or len(parts) < 3:
            raise Refusal(
                f"It changes {name}, and may change only its own folder in entries/."
                + (f" {_NO_CLAIMS}" if name == SCORES else "")
            )
        folders.add("/".join(parts[:2]))
    if len(folders) > 1:
        first, second, *_ = sorted(folders)
        raise Refusal(f"It changes both {first} and {second}, and may change only its own entry.")
    return folders.pop()


def _check_owner(folder: str, author: str, entries: Entries) -> None:
    if (held := entries.get(folder)) and held.author != author:
        raise Refusal(
            f"The entry {held.submission.name!r} belongs to {held.author}, not to {author}. "
            "Submit under another name."
        )


def check_name(entry: Description, author: str, entries: Entries) -> None:
    """Refuse a name that is another's, or that would replace an entry spelt otherwise."""
    _check_owner(entry.folder, author, entries)
    if (held := entries.get(entry.folder)) and held.submission.name != entry.name:
        raise Refusal(
            f"{entry.name!r} is too like your entry {held.submission.name!r}. Use that name to "
            "replace it, or one that differs in more than case."
        )


def check_matrix(path: Path, pin: Pin) -> None:
    """Refuse a file that `submit` could not have written. Scoring checks its values."""
    try:
        with safe_open(path, framework="pt") as file:
            if (keys := sorted(file.keys())) != ["attributions", "query_ids"]:
                raise Refusal(f"It must hold attributions and query_ids alone, not {keys!r:.100}.")
            matrix, ids = file.get_slice("attributions"), file.get_slice("query_ids")
            check_shape(matrix.get_shape(), pin.shape)
            if matrix.get_dtype() not in ("F32", "F64"):
                raise Refusal(f"Attributions must be float32 or float64, not {matrix.get_dtype()}.")
            if (ids.get_dtype(), ids.get_shape()) != ("I64", [len(pin.query_ids)]) or (
                ids[:].tolist() != pin.query_ids
            ):
                raise Refusal("Its query_ids are not the board's, as int64 in the board's order.")
    except SafetensorError as error:
        raise Refusal(
            f"It is not a safetensors file ({error}). Pickles and other formats are never loaded."
        ) from None
