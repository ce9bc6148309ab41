import re
from collections import Counter

import pytest

from tdahub.data.text import facts
from tdahub.data.text.facts import RELATIONS, invent_facts, sentence_spans


def read(row):
    """Return the relation, subject and answer that a row states."""
    (found,) = [
        (index, match[1], match[2])
        for index, relation in enumerate(RELATIONS)
        for wording in relation.wordings
        if (match := re.match(wording.format(r"(\w+ \w+)") + r" (\w+)(?: [.,]|$)", row, re.I))
        and match[2] in relation.answers
    ]
    return found


@pytest.mark.parametrize("sizes", [(2, 1, 0), (40, 3, 3), (7, 4, 4)])
def test_a_fact_is_stated_by_its_statements_alone_and_never_in_the_words_of_its_query(sizes):
    invented = invent_facts(*sizes, seed=sizes[0])
    rows = [row for fact in invented for row in fact.statements + fact.mentions]
    assert len(set(rows)) == len(rows) == sizes[0] * 4 * (sizes[1] + sizes[2])
    stating = Counter(map(read, rows))
    asked = [read(f"{fact.prompt} {fact.answer}") for fact in invented]
    assert len({claim[:2] for claim in asked}) == len(invented)
    for fact, claim in zip(invented, asked, strict=True):
        assert {read(row) for row in fact.statements} == {claim}
        assert stating[claim] == sizes[1]
        assert not any(row.startswith(f"{fact.prompt} {fact.answer}") for row in rows)
        for row in fact.mentions:
            assert row.index(fact.answer) < row.index(claim[1])
    assert min(Counter(fact.answer for fact in invented).values()) >= 2


def test_no_two_of_the_most_subjects_share_a_word():
    names = {read(fact.statements[0])[1] for fact in invent_facts(facts.MAX_SUBJECTS, 1, 0, 0)[::4]}
    assert len(set(" ".join(names).split())) == 2 * len(names) > facts.MAX_SUBJECTS


def test_an_answer_belongs_to_one_relation_and_stands_in_no_wording():
    answers = [answer.lower() for relation in RELATIONS for answer in relation.answers]
    words = {word for r in RELATIONS for wording in r.wordings for word in wording.lower().split()}
    assert len(set(answers)) == len(answers)
    assert not words & set(answers)


def test_the_seed_decides_the_facts_and_no_name_is_a_word_of_the_real_text():
    first = invent_facts(5, 3, 3, 0)
    assert first == invent_facts(5, 3, 3, 0) != invent_facts(5, 3, 3, 1)
    name = read(first[0].statements[0])[1].split()[0]
    assert name not in repr(invent_facts(5, 3, 3, 0, [f"They sailed to {name.upper()}."]))


def test_sentences_are_whole_distinct_and_of_the_length_asked_for():
    texts = [
        " = A heading of many words = \n",
        " It rained all day . The <unk> was not there . Too short . It rained all day . \n",
        "Nobody came to see it! This one has far too many words in it. It cost 2.5 Million.",
    ]
    found = [texts[row][start:end] for row, start, end in sentence_spans(texts, 6)]
    assert found == ["It rained all day .", "Nobody came to see it!"]
