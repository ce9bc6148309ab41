"""Metrics, columns and marks in words, for readers who know none of tdahub's names."""

from collections.abc import Iterable

from tdahub.results.layout import Layout

DIAGNOSTIC = "A diagnostic, never ranked."
TOP_K = "the number of training rows that count, from the highest attribution down"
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
# For the metrics that are the mean of a curve: what its axes show.
CURVE_AXES = {
    "removal_fall": ("top rows removed", "fall in the measurement"),
    "selection_quality": ("share of the training rows kept", "held-out accuracy or measurement"),
}
# The headings of tables and the words on boards.
TERMS = {
    "score": "The benchmark's official score. Brackets hold 95 % intervals.",
    "rank": "A method's rank is one plus the number of methods that beat it beyond noise, in a "
    "paired test.",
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
    "flagged": "Its public score exceeds its sealed score beyond noise, as it would if it had been "
    "fitted to the public truth. It keeps its rank.",
    "caveat": "The method itself gave this reason to doubt its attributions. It keeps its rank.",
    "identical": "An earlier entry sent the same file. The same method gives that, as does a copy.",
    "k": f"{TOP_K.capitalize()}.",
}
# The kinds of benchmark on a board, from the hardest to win without attributing.
KINDS = {
    "sealed": "Ranked against retrained models that are not published, so nobody can fit them.",
    "retrained": "Review retrains on the rows that an entry chose, so there is no truth to fit.",
    "open": "The truth is public, so an entry could be fitted to it without attributing.",
    "diagnostic": DIAGNOSTIC,
}
_MARKS = {
    "planted": "A training row that the benchmark changed or added.",
    "same trigger": "A training row that was given this query's trigger, and the trigger's label.",
    "evidence": "A training row that states the query's fact.",
}


def metric_words(name: str) -> str:
    return _METRICS.get(name, name.replace("_", " "))


def in_a_sentence(summary: str) -> str:
    """Return a task's summary as it goes on after "The score is"."""
    return summary[:1].lower() + summary[1:].removesuffix(".")


def terms_of(table: Layout) -> dict[str, str]:
    """Return what the headings of `table` mean, unless its notes say so, and k if they use it."""
    used = [*table.header, *(["k"] if "top k" in " ".join(table.notes) else [])]
    return {term: TERMS[term] for term in used if term in TERMS and TERMS[term] not in table.notes}


def mark_meanings(marks: Iterable[str]) -> dict[str, str]:
    return {mark: _MARKS.get(mark, "A training row that the task marks.") for mark in marks}
