"""The words from which facts are invented. Bundles keep their own rows, so these may change.

A wording is what comes before the answer, with ``{}`` for the subject. No answer stands in a
wording or belongs to two relations, and no relation implies another: the truth rests on that.
"""

from typing import NamedTuple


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
