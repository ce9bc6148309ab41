import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdahub.benchmarks.core.registry import task_for
from tdahub.config.builtin import builtin_cards
from tdahub.config.card import load_card
from tdahub.config.documents import read_yaml, to_yaml
from tdahub.errors import ConfigError

CARD = """\
id: mine
task: class_detection
model: {name: mlp, args: {in_features: 64, hidden: [8], num_outputs: 10, dropout: 1e-1}}
training: {optimizer: adam, lr: 1e-3, epochs: 2}
train_dataset: {source: "builtin:digits", split: train}
eval_dataset: {source: "builtin:digits", split: test}
"""


def load(tmp_path, content):
    path = tmp_path / "card.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_card(path)


def test_exponents_without_a_point_are_numbers(tmp_path):
    card = load(tmp_path, CARD)
    assert (card.training.lr, card.model.args["dropout"]) == (0.001, 0.1)


@pytest.mark.parametrize(
    "content",
    [
        CARD.replace("\n", "\r\n"),
        CARD.encode("utf-8-sig"),
        CARD.encode("utf-16"),
        f"---\n# a title\n\n{CARD}\n\n",
        CARD.replace("adam", "Adam").replace("class_detection", "Class_Detection"),
        CARD + "task_args:\n",
        CARD.replace("num_outputs: 10", "num_outputs: 010"),
    ],
)
def test_a_card_reads_the_same_however_it_is_saved(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CARD)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CARD.replace("training", "trainng"), "unknown key 'trainng'. Did you mean 'training'"),
        (CARD.replace("epochs", "epoch"), "training: unknown key 'epoch'. Did you mean 'epochs'"),
        (CARD.replace("epochs: 2", "epochs: yes"), "epochs must be a number"),
        (CARD.replace("split: test", "limit: on"), "limit must be a number"),
        (CARD.replace("1e-3", "fast"), "training.lr.*not 'fast'"),
        (CARD.replace("1e-3", ".nan"), "training.lr"),
        (CARD.replace("id: mine", "id: ../mine"), "id: "),
        (CARD.replace("id: mine\n", ""), "id: Field required"),
        (CARD.replace("builtin:digits", "https://a.invalid/b"), "is not a file or image folder"),
        (CARD + "id: again\n", "'id' is given twice"),
        (CARD + "seed: [\n", "not valid YAML"),
        (CARD + "seed: !!python/name:os.system\n", "not valid YAML"),
        (CARD + 'tune_dataset: {source: "builtin:digits", split: test, offset: 5}', "share rows"),
        (CARD.replace(", split: test", ""), "eval_dataset has no split"),
        ("", "must be a mapping"),
        ("- a list", "must be a mapping"),
        ("a: &a [*a]", "nests deeper"),
        pytest.param("[" * 5000, "nests deeper", id="brackets"),
        pytest.param("#" * 200_000, "larger than the limit", id="size"),
        pytest.param(
            "a0: &a0 [1]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)),
            "more than the limit",
            id="aliases",
        ),
    ],
)
def test_a_bad_card_names_its_fault(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, content)


def test_a_tuple_among_model_arguments_is_a_list(make_card):
    card = load_card(make_card(model={"name": "mlp", "args": {"hidden": (8, 4)}}))
    assert card.model.args == {"hidden": [8, 4]}


def test_a_missing_card_is_named(tmp_path):
    with pytest.raises(ConfigError, match="absent.yaml"):
        load_card(tmp_path / "absent.yaml")


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.floats(allow_nan=False) | st.text() | st.sampled_from(["1e-3", "no", "1_0", "~"]))
def test_stored_values_read_back_unchanged(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "value.yaml"
    path.write_bytes(to_yaml({"value": value}).encode())
    assert read_yaml(path) == {"value": value}


@pytest.mark.parametrize("name", builtin_cards())
def test_builtin_cards_are_valid_and_named_after_their_files(name):
    assert task_for(load_card(builtin_cards()[name])).card.id == name


@pytest.mark.parametrize("data", ["digits", "mnist"])
def test_class_detection_lds_and_cardinality_share_one_recipe_and_group(data):
    first, *others = (
        load_card(builtin_cards()[f"{data}_{task}"])
        for task in ("class_detection", "linear_datamodeling", "top_k_cardinality")
    )
    assert first.explanations_group
    for other in others:
        assert set(first.differences(other)) <= {"id", "description", "task", "task_args"}


def test_a_no_break_space_is_named_with_its_line(tmp_path):
    with pytest.raises(ConfigError, match="Line 2 has a no-break space"):
        load(tmp_path, CARD.replace("task: ", "task:\u00a0"))
