"""From the columns of a source to a `Table`."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor

from tdahub._randomness import permutation
from tdahub.config.card import Kind
from tdahub.config.dataset import DatasetSpec
from tdahub.data import coding as code
from tdahub.data import lists
from tdahub.data.coding import Coding, ColumnCoding
from tdahub.data.images import decode_images, image_keys
from tdahub.data.numbers import is_numeric, read_numbers
from tdahub.data.roles import Roles
from tdahub.data.rows import Rows, notice_once
from tdahub.data.survey import holds_messages
from tdahub.data.table import Labels, Table
from tdahub.data.text.chat import conversation, first_format_conversation
from tdahub.errors import DataError, suggest

_Values = dict[str, np.ndarray]


class Decoder:
    """Decodes one data set as the training data was `trained`; if that is None, it is that data.

    A task's further data sets are not `labelled`: their labels need not be the model's classes.
    """

    def __init__(
        self, spec: DatasetSpec, kind: Kind, roles: Roles, trained: Coding | None, labelled: bool
    ) -> None:
        self._spec, self._kind, self._roles = spec, kind, roles
        self._trained, self._labelled = trained, labelled
        self._coding = trained or Coding()
        self._policy = spec.missing or self._coding.missing
        if trained and self._policy == "fill" != trained.missing:
            raise DataError(f"To fill in {spec}, give the training data `missing: fill`.")

    def table(self, rows: Rows, wanted: Labels) -> Table:
        spec, roles = self._spec, self._roles
        inherited = filter(None, map(rows.find, self._coding.verbatim))
        rows = replace(rows, categorical={*rows.columns(spec.categorical), *inherited})
        form = self._label_form(rows, wanted)
        image = self._kind == "tensors" and rows.is_image(roles.inputs[0])
        features = roles.inputs if self._kind == "tensors" and not image else []
        targets = roles.labels if form == "numbers" else []
        rows = self._of_classes(self._long_enough(rows), form)
        rows = rows.take(run_of(spec, len(rows)))
        if not spec.is_local:
            rows = rows.take(shuffled_part(spec, len(rows)))
        if self._policy:
            rows = self._complete(rows, features, form)

        values = self._values(rows, features, targets)
        if spec.is_local and any(_ends_with_sum(values[name]) for name in targets):
            raise rows.ends_with_totals()
        whole = wanted == "any" and not any((values[name] % 1).any() for name in targets)
        texts = None if self._kind == "tensors" else read_texts(rows, self._kind, roles)
        classes = np.full(len(rows), "0", dtype=object)
        if form == "classes":
            classes = code.read_categories(rows, roles.labels[0])
        if spec.is_local and spec.part:
            cells = [values[name] for name in features] if texts is None else list(texts.T)
            keys = image_keys(rows, roles.inputs[0]) if image else _keys(cells)
            kept = held_apart(spec, keys, classes)
            rows, classes = rows.take(kept), classes[kept]
            values = {name: column[kept] for name, column in values.items()}
            texts = None if texts is None else texts[kept]

        numbers = {name: values.pop(name) for name in targets}
        if not self._trained:
            self._coding = self._fitted(rows, values, numbers, wanted == "numbers", whole)
        labels = self._labels(rows, form, numbers, classes, texts)
        if image:
            channels = self._coding.channels if self._labelled else None
            inputs = decode_images(rows, roles.inputs[0], spec, channels)
            self._learn(channels=inputs.shape[1])
        elif features:
            inputs = code.code_columns(rows, values, self._coding)
        else:
            inputs = torch.empty(len(rows), 0)
        return Table(inputs, labels, texts, coding=self._coding, places=rows.places)

    def _of_classes(self, rows: Rows, form: str | None) -> Rows:
        if not (wanted := self._spec.classes):
            return rows
        if form != "classes":
            raise DataError(f"{self._spec} is not labelled with classes. Remove `classes`.")
        labels = code.read_categories(rows, self._roles.labels[0])
        if absent := [name for name in wanted if name not in labels]:
            known = suggest(absent[0], set(labels))
            raise DataError(f"No row of {self._spec} has the label {absent[0]!r}. {known}")
        return rows.take(np.isin(labels, wanted))

    def _label_form(self, rows: Rows, wanted: Labels) -> str | None:
        """Return how the label is read: as classes, numbers, sets, choices or words, or not."""
        labels = self._roles.labels
        if self._kind == "generation" or not labels:
            return None
        if self._kind in ("choices", "words"):
            return self._kind
        numeric = wanted == "numbers" or (wanted == "sets" and len(labels) > 1)
        if wanted == "any" and self._trained:
            numeric = bool(self._trained.targets)
        elif wanted == "any":
            numeric = all(x not in rows.categorical and is_numeric(rows, x) for x in labels)
        form = "numbers" if numeric else "sets" if wanted == "sets" else "classes"
        if not self._labelled:  # The Hub's class numbers are a part of such rows' hash.
            is_kept = form == "classes" and not self._spec.is_local and rows.is_typed(labels[0])
            return form if is_kept else None
        if len(labels) > 1 and not numeric:
            raise DataError(
                f"Several labels, {labels}, need `objective: regression` or `multi_label`."
            )
        return form

    def _long_enough(self, rows: Rows) -> Rows:
        spec, roles = self._spec, self._roles
        names = roles.inputs + roles.labels if self._kind == "generation" else roles.inputs
        is_text = self._kind == "text" or (
            self._kind == "generation" and not holds_messages(rows, names[-1])
        )
        if spec.min_words and not is_text:
            raise DataError(f"min_words is for plain text, and {spec} is not that. Remove it.")
        is_one_text = is_text and self._kind == "generation" and len(names) == 1
        if not (least := spec.min_words or int(is_one_text)):
            return rows
        words = np.sum([[len(x.split()) for x in rows.strings(k).to_pylist()] for k in names], 0)
        if not (kept := np.flatnonzero(words >= least)).size:
            raise DataError(f"No row of {spec} has {least:,} or more words in {names}.")
        return rows.take(kept)

    def _complete(self, rows: Rows, features: list[str], form: str | None) -> Rows:
        """Leave out the rows that lack a value which is not filled in. A prompt may be empty."""
        inputs, labels = self._roles.inputs, self._roles.labels
        texts = {"tensors": [], "generation": (inputs + labels)[-1:]}.get(self._kind, inputs)
        names = [] if form in (None, "sets") else labels
        names = names + (features if self._policy == "drop" else []) + texts
        masks = {x: rows.gaps(x, text=x in texts) for x in names}
        if not (lacking := [name for name, mask in masks.items() if mask.any()]):
            return rows
        dropped = np.any([masks[name] for name in lacking], axis=0)
        without = f"of {rows.origin} with no value in {lacking!r:.200}"
        if dropped.all():
            raise DataError(f"There are only rows {without}. Leave out a column, or mend the rows.")
        notice_once(f"Rows {without} are left out: {dropped.sum():,}, in {rows.where(dropped)}.")
        return rows.take(~dropped)

    def _values(self, rows: Rows, features: list[str], targets: list[str]) -> _Values:
        """Return numbers as float64 and categories as strings."""
        fill = self._policy == "fill"
        if self._trained and features:
            coded = zip(features, code.codings_for(self._trained.columns, features), strict=True)
            numeric = [name for name, coding in coded if coding.categories is None]
        else:
            numeric = [x for x in features if x not in rows.categorical and is_numeric(rows, x)]
        numbers = read_numbers(rows, numeric + targets, self._spec.decimal, fill=fill)
        return {
            name: numbers[name] if name in numbers else code.read_categories(rows, name, fill=fill)
            for name in features + targets
        }

    def _fitted(
        self, rows: Rows, features: _Values, targets: _Values, scaled: bool, whole: bool
    ) -> Coding:
        """Return what the training rows decide. Its targets may be `scaled`, or stay `whole`."""
        spec, roles, fill = self._spec, self._roles, self._policy == "fill"
        scale = spec.is_local if spec.standardize is None else spec.standardize
        columns = [code.fit_column(rows, *column, scale, fill) for column in features.items()]
        unread = [] if self._kind == "tensors" else [x for x in rows.names if x not in roles.read]
        return Coding.model_construct(
            label=next(iter(roles.labels), None),
            targets=[code.fit_column(rows, *each, scale and scaled) for each in targets.items()],
            whole=whole and bool(targets),
            columns=columns or [ColumnCoding(name=name) for name in roles.inputs],
            verbatim=sorted(rows.categorical),
            missing=spec.missing,
            chat=roles.chat,
            unread=unread,
        )

    def _labels(
        self, rows: Rows, form: str | None, targets: _Values, classes: np.ndarray, texts: Any
    ) -> Tensor:
        if form is None:
            return torch.zeros(len(rows), dtype=torch.int64)
        if form == "numbers":
            return code.code_targets(rows, targets, self._coding)
        name = self._roles.labels[0]
        if form != "classes":
            read = {"sets": lists.class_sets, "choices": lists.right_choices, "words": lists.tags}
            labels, names = read[form](rows, name, texts, self._trained)
            self._learn(classes=names)
            return labels
        # The Hub's whole numbers are class numbers, whether or not these rows have them all.
        are_names = self._spec.is_local or name in rows.categorical or not rows.is_typed(name)
        if not self._trained and are_names:
            self._learn(classes=code.fit_classes(rows, name, classes))
        known = self._coding.classes if self._labelled else None
        return code.code_labels(rows, name, classes, known)

    def _learn(self, **found: Any) -> None:
        if not self._trained:
            self._coding = self._coding.model_copy(update=found)


def _ends_with_sum(values: np.ndarray) -> bool:
    """Say whether the last number is the sum of the others, and too far beyond them for chance."""
    above, last = values[:-1], values[-1]
    is_far = values.ndim == 1 and abs(last) > 2 * abs(above).max(initial=0) > 0
    return bool(is_far and np.isclose(last, above.sum(), rtol=1e-3))


def read_texts(rows: Rows, kind: Kind, roles: Roles, *, tidy: bool = True) -> np.ndarray:
    """Return ``[N, K]`` strings. Unless `tidy`, plain text stays exactly as it is."""
    if kind in ("choices", "words"):
        read = lists.choices if kind == "choices" else lists.words
        return np.array(read(rows, roles.inputs), object)
    names = roles.inputs + roles.labels if kind == "generation" else roles.inputs
    turns = {x: rows.values(x) for x in names if kind == "generation" and holds_messages(rows, x)}
    for name in names if kind == "text" else names[-1:]:  # A prompt may be empty.
        rows.refuse_missing(name, rows.gaps(name, text=True))
    columns = [turns.get(x) or rows.strings(x, trimmed=False).to_pylist() for x in names]
    if roles.chat:
        return np.array(_conversations(rows, roles, dict(zip(names, columns, strict=True))), object)
    if turns:  # Only in a bundle of format 1 are messages no `chat`.
        return np.array(
            [[first_format_conversation(x)] for x in zip(*columns, strict=True)], object
        )
    if kind == "generation":
        prompts = [_joined(parts) for _, *parts in zip(columns[-1], *columns[:-1], strict=True)]
        columns = [prompts, columns[-1]]
    if tidy:
        columns = _tidied(columns, line_breaks=kind == "generation" and len(names) > 1)
    return np.array(columns, object).T


def _conversations(rows: Rows, roles: Roles, columns: dict[str, list[Any]]) -> list[list[str]]:
    extras = {key: rows.values(name) for key, name in roles.extras.items()}
    if system := roles.extras.get("system"):
        extras["system"] = rows.strings(system, trimmed=False).to_pylist()
    *prompts, answers = (cells for name, cells in columns.items() if name != system)
    found = []
    for row, (answer, *parts) in enumerate(zip(answers, *prompts, strict=True)):
        given = {key: cells[row] for key, cells in extras.items()}
        where = f"{rows.where(row)} of {rows.origin}"
        prompt = [turn for part in parts if isinstance(part, list) for turn in part]
        if text := _joined([part for part in parts if isinstance(part, str)]):
            prompt.append({"role": "user", "content": text})
        if parts and not prompt:
            raise DataError(f"The prompt in {where} is empty. Mend or remove the row.")
        if parts and isinstance(answer, str):
            answer = [{"role": "assistant", "content": answer}]
        found.append([conversation(prompt, answer, where, **given)])
    return found


def _joined(parts: list[str]) -> str:
    """Return the columns of a prompt as one text, with an empty line between them."""
    return parts[0] if len(parts) == 1 else "\n\n".join(filter(str.strip, parts))


def _tidied(columns: list[list[str]], *, line_breaks: bool) -> list[list[str]]:
    """Drop outer white space, but for `line_breaks` between a prompt and its completion."""
    tidy = [[normalize("NFC", text.strip()) for text in column] for column in columns]
    for row, (prompt, answer) in enumerate(zip(*columns, strict=True) if line_breaks else ()):
        end, start = prompt[len(prompt.rstrip()) :], answer[: -len(answer.lstrip())]
        if "\n" in end + start:
            tidy[0][row] += end.replace("\r\n", "\n")
            tidy[1][row] = start.replace("\r\n", "\n") + tidy[1][row]
    return tidy


def _keys(columns: list[np.ndarray]) -> Iterable[Hashable]:
    """Return what rows with the same inputs have in common."""
    parts: list[Iterable[Hashable]] = [c for c in columns if c.dtype == object]
    if numbers := [c.reshape(len(c), -1) for c in columns if c.dtype != object]:
        parts.append(row.tobytes() for row in np.concatenate(numbers, axis=1) + 0.0)  # −0 is 0
    return zip(*parts, strict=True)


def run_of(spec: DatasetSpec, size: int) -> slice:
    if spec.offset >= size:
        raise DataError(f"{spec} has {size:,} rows, so offset {spec.offset:,} leaves none.")
    return slice(spec.offset, min(size, spec.offset + (spec.limit or size)))


def shuffled_part(spec: DatasetSpec, size: int) -> np.ndarray:
    """Return the rows of ``spec.part``, in order."""
    if not spec.part:
        return np.arange(size)
    start, stop = (int(share * size) for share in (spec.part.start, spec.part.stop))
    return _not_empty(np.sort(permutation(size, spec.part.seed, "part").numpy()[start:stop]), spec)


def held_apart(spec: DatasetSpec, keys: Iterable[Hashable], labels: np.ndarray) -> np.ndarray:
    """Return the rows of ``spec.part`` of each class, with rows of equal `keys` kept together.

    A copy of a training row is no held-out row. A part that starts at 0 has every class.
    """
    assert spec.part
    first_with: dict[Hashable, int] = {}
    firsts = np.array([first_with.setdefault(key, row) for row, key in enumerate(keys)])
    leaders, group, sizes = np.unique(firsts, return_inverse=True, return_counts=True)
    classes = np.unique(labels[leaders], return_inverse=True)[1]
    shuffle = permutation(len(leaders), spec.part.seed, "part").numpy()
    order = shuffle[classes[shuffle].argsort(kind="stable")]
    shares = np.empty(len(leaders))
    for members in np.split(order, np.bincount(classes).cumsum()[:-1]):
        counts = sizes[members]
        shares[members] = (counts.cumsum() - counts) / counts.sum()
    # Classes of three rows reach no further than 2/3, so the furthest rows fill the stretch beyond.
    if furthest := shares.max():
        last = shuffle[shares[shuffle] == furthest]
        shares[last] = np.maximum(furthest, (len(firsts) - sizes[last].cumsum()) / len(firsts))
    inside = (spec.part.start <= shares) & (shares < spec.part.stop)
    return _not_empty(np.flatnonzero(inside[group]), spec)


def _not_empty(rows: np.ndarray, spec: DatasetSpec) -> np.ndarray:
    if spec.part and not len(rows):
        raise DataError(
            f"The part {spec.part.start} to {spec.part.stop} of {spec} is empty: it has too few "
            "different rows. Widen the part, or give more data."
        )
    return rows
