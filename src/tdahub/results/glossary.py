"""Metrics, columns and marks in words, for readers who know none of tdahub's names."""

import re
from collections.abc import Iterable

from tdahub.results.layout import Layout

DIAGNOSTIC = "A diagnostic, never ranked."
TOP_K = "the number of training rows that count, from the highest attribution down"
AUDITS_OWN = (
    "These scores are from the audit's own runs, and can differ from the table's: by default it "
    "tunes each method over its grid, on the tune split."
)
_METRICS = {
    "average_precision": "mean average precision",
    "detection_auc": "area under the detection curve",
    "lds": "linear datamodeling score",
    "leave_one_out_pearson": "correlation with leaving a row out",
    "randomization_correlation": "rank correlation with a random model",
    "reciprocal_rank": "mean reciprocal rank",
    "removal_fall": "fall without the top rows",
    "selection_quality": "held-out quality after selection",
    "tail_patch_rise": "rise in the answer's probability",
    "top_k_cardinality": "share of distinct top rows",
    "top_k_precision": "share of top rows that are relevant",
    "top_k_recall": "share of queries with a relevant top row",
}
# For the metrics that are the mean of a curve: what its sizes are.
CURVE_SIZES = {
    "removal_fall": "top rows removed",
    "selection_quality": "share of the training rows kept",
}
# The headings of tables and the words on boards.
TERMS = {
    "score": "The benchmark's official score. Brackets hold 95 % intervals.",
    "rank": "A method's rank is one plus the number of methods that beat it beyond noise, in a "
    "paired test.",
    "mean place": "Mean place is the place by score, averaged over the ranked benchmarks; methods "
    "with no result on a benchmark share its last places, but a stored one that was not run has "
    "no mean place. Its brackets hold the best and the worst mean place that the paired tests "
    "allow.",
    "gap to first": "The score less that of the first row, paired on the same queries.",
    "seconds": "The time to set the method up and explain all queries, on the machine that ran it.",
    "set-up s": "The seconds until the method has answered a first query, as a warm-up.",
    "s a query": "The seconds for each query after that.",
    "models": "How many models the method trained or replayed for itself.",
    "peak MB": "The most memory that the method's run added to its process, without any workers.",
    "GPU MB": "The most memory that the method's run added on CUDA devices.",
    "bytes a row": "What the method keeps on disk for each training row.",
    "noise_ceiling": "What a perfect predictor would score, given the noise of retraining.",
    "ceiling_share": "The score as a share of the noise ceiling.",
    "random_removal": "The same fall when as many random rows are removed.",
    "flipped": "The share of predictions that change when the top rows are removed.",
    "random_selection": "The same score when as many random rows are kept.",
    "all_rows": "The same score when all rows are kept.",
    "rank_agreement": "The rank correlation with the first method's attributions.",
    "top_k_overlap": "The share of top rows that the first method also puts on top.",
    "sealed score": "The score against truth that only the keeper has. It decides the rank.",
    "public score": "The score against the published truth, which anyone can compute, and fit.",
    "baseline": "A trivial score that ignores the model or the query, added by the board: the best "
    "of its family on other queries. A method has shown something only if it beats them all.",
    "stored": "A stored result came with the benchmark, on the same queries. The board did not "
    "recompute it, and the command tdahub results has an option that does.",
    "machines": "They are self-reported, and are sorted or drawn together only if they name the "
    "same hardware.",
    "flagged": "On a sealed benchmark, its public score exceeds its sealed score beyond noise, as "
    "it would if it had been fitted to the public truth. Its scores on open benchmarks may then be "
    "fitted too. It keeps its rank.",
    "caveat": "The method itself gave this reason to doubt its attributions. It keeps its rank.",
    "identical": "An earlier entry sent the same file. The same method gives that, as does a copy.",
}
# Words that stand in the notes of tables.
_WORDS = {
    "top k": f"Here k is {TOP_K}.",
    "measurement": "The number that is attributed for a query, such as its loss or its margin.",
    "margin": "log p − log(1 − p), where p is the probability of the query's target.",
    "fresh runs": "Each retraining has new initial weights, and a new order of the rows.",
    "fixed run": "Each retraining repeats the main run, with the same initial weights and order, "
    "and gives the rows that are left out the weight 0.",
    "audit": "A test of whether a listed trivial score wins a benchmark. It is passed if the "
    "truth is causal, and a built-in method beats each of them beyond noise.",
}
# The kinds of table on a board: all benchmarks, then from the hardest to win without attributing.
KINDS = {
    "overall": "Every ranked benchmark counts alike, and a lower mean place is better.",
    "sealed": "Ranked against retrained models that are not published, so nobody can fit them.",
    "retrained": "Review retrains on the rows that an entry chose, so there is no truth to fit.",
    "open": "The truth is public, so an entry could be fitted to it without attributing.",
    "diagnostic": DIAGNOSTIC,
}
_MARKS = {
    "planted": "A training row that the benchmark changed or added.",
    "same trigger": "A training row that was given this query's trigger, and the trigger's label. "
    "Other rows can look alike, with another trigger or with a decoy. They did not teach the model "
    "this trigger, so they are misses.",
    "evidence": "A training row that states the query's fact.",
}


def metric_words(name: str) -> str:
    return _METRICS.get(name, name.replace("_", " "))


def in_a_sentence(summary: str) -> str:
    """Return a task's summary as it goes on after "The score is"."""
    return summary[:1].lower() + summary[1:].removesuffix(".")


def words_in(notes: Iterable[str]) -> dict[str, str]:
    """Return what the field's words in `notes` mean."""
    text = " ".join(notes)
    return {word: meaning for word, meaning in _WORDS.items() if re.search(rf"\b{word}\b", text)}


def terms_of(table: Layout) -> dict[str, str]:
    """Return what the words of `table` mean: its headings, unless its notes say so, and theirs."""
    headings = {term: TERMS[term] for term in table.header if term in TERMS}
    unsaid = {term: meaning for term, meaning in headings.items() if meaning not in table.notes}
    return unsaid | words_in(table.notes)


def mark_meanings(marks: Iterable[str]) -> dict[str, str]:
    return {mark: _MARKS.get(mark, "A training row that the task marks.") for mark in marks}
