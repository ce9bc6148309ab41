"""Metrics, columns and marks in words, for readers who know none of tdahub's names."""

from collections.abc import Iterable, Sequence

from tdahub.report.records import Strip
from tdahub.report.tables import Table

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
_COLUMNS = {
    "score": "The benchmark's official score. Brackets hold 95 % intervals.",
    "rank": "The place by score. A new rank starts only where a gap is more than noise.",
    "gap to first": "The score less that of the first row, paired on the same queries.",
    "seconds": "The time to set the method up and explain all queries, on the machine of this run.",
    "set-up s": "The seconds until the method has answered a first query, as a warm-up.",
    "s a query": "The seconds for each query after that.",
    "models": "How many models the method trained or replayed for itself.",
    "noise_ceiling": "What a perfect predictor would score, given the noise of retraining.",
    "ceiling_share": "The score as a share of the noise ceiling.",
    "random_removal": "The same fall when as many random rows are removed.",
    "flipped": "The share of predictions that change when the top rows are removed.",
    "random_selection": "The same score when as many random rows are kept.",
    "all_rows": "The same score when all rows are kept.",
    "rank_agreement": "The rank correlation with the first method's attributions.",
    "top_k_overlap": "The share of top rows that the first method also puts on top.",
}
_MARKS = {
    "planted": "A training row that the benchmark changed or added.",
    "same trigger": "A training row that was given this query's trigger, and the trigger's label.",
    "evidence": "A training row that states the query's fact.",
}


def metric_words(name: str) -> str:
    return _METRICS.get(name, name.replace("_", " "))


def terms_of(table: Table) -> dict[str, str]:
    """Return what the headings of `table` mean, and k if its notes speak of it."""
    terms = {heading: _COLUMNS[heading] for heading in table.header if heading in _COLUMNS}
    return terms | ({"k": f"{TOP_K.capitalize()}."} if "top k" in " ".join(table.notes) else {})


def hit_count(strips: Sequence[Strip]) -> str:
    """Count the hits among the highest examples. Empty where the truth names no relevant rows."""
    hits = [example.hit for strip in strips for example in strip.top if example.hit is not None]
    if not hits:
        return ""
    possible = sum(min(len(strip.top), strip.relevant) for strip in strips)
    found, missed = hits.count(True), hits.count(False)
    text = f"{found} hit{'s' * (found != 1)}, {missed} miss{'es' * (missed != 1)}"
    return text + f" (at most {possible} can hit)" * (possible < len(hits))


def mark_meaning(strips: Iterable[Strip]) -> dict[str, str]:
    """Return the word that marks some of these examples, if any has it, and what it means."""
    marked = (s.mark for s in strips if any(item.planted for item in [*s.top, *s.bottom]))
    return {mark: _MARKS.get(mark, "A training row that the task marks.") for mark in marked}
