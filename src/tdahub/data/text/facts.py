"""Invented facts, the rows that state them, the rows that only seem to, and real text around.

A wording is what comes before the answer, with ``{}`` for the subject. No answer stands in a
wording or belongs to two relations, and no relation implies another: the truth rests on that.
Bundles keep their own rows, so the words may change.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypeVar

from tdahub._randomness import permutation
from tdahub.errors import DataError


class Relation(NamedTuple):
    """Each of `wordings` says that it holds, in words of its own."""

    wordings: tuple[str, ...]
    answers: tuple[str, ...]


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


RELATIONS = (
    Relation(
        (
            "{} was born in",
            "{} is a native of",
            "The birthplace of {} is",
            "{} came into the world in",
            "{} began life in",
        ),
        _words(
            "Paris Rome Berlin Madrid Vienna Dublin Lisbon Athens Prague Warsaw Oslo Cairo Tokyo "
            "Sydney Boston Chicago Toronto Delhi Moscow Seoul"
        ),
    ),
    Relation(
        (
            "{} works as a",
            "{} earns a living as a",
            "By profession {} is a",
            "{} holds the job of",
            "The occupation of {} is",
        ),
        _words(
            "lawyer doctor farmer teacher pilot nurse banker sailor chef judge dentist priest "
            "soldier painter tailor butcher waiter miner baker poet"
        ),
    ),
    Relation(
        (
            "{} speaks",
            "{} is fluent in",
            "The language of {} is",
            "{} converses in",
            "{} talks to people in",
        ),
        _words(
            "French German Spanish Italian Russian Arabic Hindi Dutch Greek Polish Swedish "
            "Turkish Korean Hebrew Finnish Danish Persian Thai Welsh Czech"
        ),
    ),
    Relation(
        (
            "{} has a pet",
            "{} owns a tame",
            "At home {} keeps a",
            "The animal belonging to {} is a",
            "{} is the keeper of a",
        ),
        _words(
            "dog cat horse rabbit goat snake turtle monkey pig duck frog fox lizard sheep mouse "
            "pigeon wolf donkey spider deer"
        ),
    ),
)

# Someone else, of whom a thing is said, and how the subject is named after it.
STRANGERS = ("a stranger", "a neighbour", "a guest", "a visitor")
ASIDES = ("said {}", "wrote {}", "heard {}", "recalls {}")

# A name is two words, each an opening and an ending.
OPENINGS = _words(
    "Zor Vel Kra Thal Bren Dov Fen Gral Hax Jor Kel Lom Mur Nev Orl Pav Quen Ryl Sov Tav Ulm Vex "
    "Wen Yar Zim Drel Grim Hov Kov Lun Nim Prav"
)
ENDINGS = _words(
    "ak eth ix oth une ask olt ich urn ova esh ond ilk ump ard ott ith orn usk ell ang ov ald ink"
)

MAX_SUBJECTS = 300
MAX_STATEMENTS = min(len(relation.wordings) for relation in RELATIONS) - 1
MAX_MENTIONS = min(MAX_STATEMENTS, len(STRANGERS), len(ASIDES))
# From a capital to the stop before the next one. Headings, which have no stop, never match.
_SENTENCE = re.compile(r"(?:^\s*|(?<=[.!?])\s+)([A-Z][^.!?]*[.!?])(?=\s+[A-Z]|\s*$)")
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Fact:
    """`prompt` asks for `answer` in a wording that none of the fact's `statements` has.

    `mentions` give the answer to someone else and only then name the subject. They have the fact's
    words, but a model that reads from the left cannot learn the fact from them.
    """

    relation: int
    prompt: str
    answer: str
    statements: list[str]
    mentions: list[str]


def invent_facts(
    subjects: int, statements: int, mentions: int, seed: int, avoid: Iterable[str] = ()
) -> list[Fact]:
    """Return one fact of each relation for each subject, whose name is no word of `avoid`."""
    facts = []
    names = _names(subjects, seed, avoid)
    for index, relation in enumerate(RELATIONS):
        # Dealt in turn, so that no answer is a better guess than another, and none has one subject.
        answers = _shuffled(relation.answers, seed, "answers", index)[: max(1, subjects // 2)]
        for turn, subject in enumerate(_shuffled(names, seed, "subjects", index)):
            answer, purpose = answers[turn % len(answers)], (index, subject)
            asked, *others = _shuffled(relation.wordings, seed, "wordings", *purpose)
            stated = [_sentence(wording, subject, answer) for wording in others[:statements]]
            # From none to all of the mentions have the query's wording: some facts are harder.
            alike = _shuffled(range(mentions + 1), seed, "alike", *purpose)[0]
            parts = zip(
                [asked] * alike + others[: mentions - alike],
                _shuffled(STRANGERS, seed, "strangers", *purpose),
                _shuffled(ASIDES, seed, "asides", *purpose),
                strict=False,
            )
            mentioned = [
                _sentence(wording, stranger, f"{answer} , {aside.format(subject)}")
                for wording, stranger, aside in parts
            ]
            facts.append(Fact(index, asked.format(subject), answer, stated, mentioned))
    return facts


def _sentence(wording: str, subject: str, ending: str) -> str:
    text = f"{wording.format(subject)} {ending} ."  # punctuation stands apart, as in WikiText
    return text[0].upper() + text[1:]


def sentence_spans(texts: Sequence[str], max_words: int) -> list[tuple[int, int, int]]:
    """Return the row, start and end of each distinct sentence of 4 to `max_words` words."""
    spans = {
        match[1]: (row, *match.span(1))
        for row, text in enumerate(texts)
        for match in _SENTENCE.finditer(text)
        # WikiText has <unk> in place of rare words.
        if 4 <= len(match[1][:-1].split()) <= max_words and "<unk>" not in match[1]
    }
    return list(spans.values())


def _names(count: int, seed: int, avoid: Iterable[str]) -> list[str]:
    """Return names of two words, of which no word is in another name."""
    taken = {word for text in avoid for word in re.findall(r"\w+", text.lower())}
    words = _shuffled(["".join(parts) for parts in product(OPENINGS, ENDINGS)], seed, "names")
    free = [word for word in words if word.lower() not in taken]
    if len(free) < 2 * count:
        raise DataError(
            f"The text leaves invented names for {len(free) // 2} subjects, not {count}. "
            "Lower task_args.subjects."
        )
    return [f"{free[2 * index]} {free[2 * index + 1]}" for index in range(count)]


def _shuffled(items: Sequence[_Item], seed: int, *purpose: str | int) -> list[_Item]:
    return [items[index] for index in permutation(len(items), seed, "facts", *purpose).tolist()]
