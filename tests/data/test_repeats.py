"""Which rows count as one cluster, and which column is guessed to keep rows together."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from iwfit_hf import load_text_dataset
from iwfit_hf.data.repeats import find_clusters, keep_together_column
from iwfit_hf.data.splits import CLUSTER, with_clusters
from iwfit_hf.utils.messages import InputError

MESSAGE = "my new card has still not arrived"
LONG = (
    "we ordered the blue kettle three weeks ago and the courier left it in the rain outside our shed where it rusted"
)
DISCLAIMER = "This message and all that is attached to it are confidential, and meant only for the person addressed."


def words(count, rng):
    return " ".join("".join(letters) for letters in rng.choice(list("abcdefghiklmnoprstu"), (count, 5)))


def unrelated(count, length=6):
    rng = np.random.default_rng(0)
    return [words(length, rng) for _ in range(count)]


def load(texts, labels=None, **columns):
    labels = np.arange(len(texts)) % 2 if labels is None else labels
    return load_text_dataset(pd.DataFrame({"text": texts, "label": labels, **columns}))["train"]


def clusters_of(*texts):
    return find_clusters(load([*texts, *unrelated(30)]))[: len(texts)].tolist()


@pytest.mark.parametrize(
    "texts",
    [
        ["Card lost", "Card lost, ticket #48213", "card lost, Ticket #7", "Card lost, ticket AB-991"],
        [MESSAGE, f"Hi Anna, {MESSAGE}", f"Dear support team,\n{MESSAGE}", f"hello {MESSAGE}"],
        [MESSAGE, f"{MESSAGE}. Regards, Bob Smith", f"{MESSAGE}, thanks", f"{MESSAGE}.\n- Zoë"],
        [f"This is Anna and {MESSAGE}", f"This is Bob Smith and {MESSAGE}"],
        [f"{MESSAGE} a@example.org", f"{MESSAGE} https://example.org/a?b"],
        [LONG, f"guten tag {LONG}", f"{LONG} viele grüße"],
        ["我的订单123还没有到", "我的订单98765还没有到"],
    ],
    ids=["number", "greeting", "signature", "name", "address", "few words of many", "no spaces"],
)
def test_near_copies_share_a_cluster(texts):
    assert len(set(clusters_of(*texts))) == 1


@pytest.mark.parametrize(
    "texts",
    [
        ["card lost", "card found"],
        ["Card Lost", "Card Found"],
        ["Hi Anna, card lost. Regards, Bob", "Hi Anna, card found. Regards, Bob"],
        ["I want to report that my card was lost", "I want to report that my card was found"],
        ["Who is Zebulon Pike?", "Who is Desmond Tutu?"],
        ["Thanks!", "Hello!", "123", "456", "👍", "👎"],
        ["我的卡丢了", "我的卡到了"],
    ],
)
def test_short_texts_that_differ_in_a_word_are_apart(texts):
    assert len(set(clusters_of(*texts))) == len(texts)


def test_a_disclaimer_neither_joins_texts_nor_parts_copies():
    texts = unrelated(40, length=2)
    found = find_clusters(load([*(f"{text}. {DISCLAIMER}" for text in texts), texts[0]]))
    assert len(set(found)) == 40
    assert found[0] == found[40]


def test_longer_texts_are_joined_as_their_exact_similarity_says():
    rng = np.random.default_rng(1)
    texts = [f"{text} {words(added, rng)}" for text in unrelated(40, length=30) for added in (0, 2, 40)]
    triples = [set(zip(text.split(), text.split()[1:], text.split()[2:])) for text in texts]
    found = find_clusters(load(texts))
    for a, b in combinations(range(len(texts)), 2):
        assert (found[a] == found[b]) == (len(triples[a] & triples[b]) / len(triples[a] | triples[b]) > 0.7)


@pytest.mark.parametrize("others", [0, 60])
def test_a_template_that_fills_the_file_is_still_split_and_named(others, capsys):
    texts = [f"the invoice for order {number} is wrong" for number in [0, *range(39)]]
    found = find_clusters(load(texts + unrelated(others), [0] * 20 + [1] * (20 + others)))
    assert (len(set(found)), found[0]) == (39 + others, found[1])
    assert f"40 of {40 + others} rows follow a few templates" in capsys.readouterr().out


def test_a_columns_values_and_copies_join_across_splits_and_blank_cells_join_nothing():
    train = load([MESSAGE, "one", "two", "three", *unrelated(30)], Ticket=["a", "a", " ", " ", *[None] * 30])
    test = load([f"Hi, {MESSAGE}", "four"])
    found = with_clusters({"train": train, "test": test}, "ticket")
    clusters = [*found["test"][CLUSTER], *found["train"][CLUSTER]]
    assert clusters[0] == clusters[2] == clusters[3]
    assert len(set(clusters)) == len(clusters) - 2


def test_a_stock_phrase_does_not_chain_all_tickets_into_one_cluster():
    texts = [text if row % 4 else "Any news?" for row, text in enumerate(unrelated(200))]
    texts[5] = texts[1]
    found = find_clusters(load(texts, ticket=np.arange(200) // 4), "ticket")
    assert np.bincount(found).tolist() == [8] + [4] * 48


TICKETS = np.arange(400) // 4
LABELS = np.random.default_rng(0).integers(3, size=100)[TICKETS]


@pytest.mark.parametrize(
    ("name", "values", "labels"),
    [
        ("ticket_id", TICKETS, np.sort(LABELS)),
        ("ref", np.array(unrelated(100))[TICKETS], LABELS),
        ("ref", TICKETS, np.where(np.arange(400) % 4, LABELS, 0)),
    ],
)
def test_a_column_of_small_groups_that_tell_the_label_is_guessed(name, values, labels, capsys):
    rows = load(unrelated(400), labels, **{name: values, "shop": np.arange(400) % 50})
    assert keep_together_column(rows, None) == name
    assert f"Rows with the same '{name}'" in capsys.readouterr().out
    assert keep_together_column(rows, "none") is None


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("id", np.arange(400)),
        ("user_id", np.random.default_rng(1).integers(100, size=400)),
        ("team", LABELS * 2 + np.arange(400) % 2),
        ("length", LABELS * 30 + np.random.default_rng(1).integers(40, size=400)),
        ("day", pd.to_datetime(LABELS * 30 + TICKETS % 30, unit="D").astype(str)),
        ("subcategory", TICKETS),
    ],
)
def test_an_ordinary_column_is_not_guessed(name, values):
    assert keep_together_column(load(unrelated(400), LABELS, **{name: values}), None) is None


def test_an_unknown_column_is_refused():
    with pytest.raises(InputError, match='--keep_together "tiket" is not among.*Did you mean "ticket"'):
        keep_together_column(load(unrelated(4), ticket=range(4)), "tiket")
