"""What samples look like over many seeds. Nothing here knows how they are drawn."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dask_sampling import (
    SamplingError,
    Strata,
    balanced_indices,
    balanced_split,
    iter_batches,
)

pytestmark = pytest.mark.filterwarnings("ignore:N=.* is less than", "ignore:The part .* has")

RANDOM = np.random.default_rng(0)
KIND = RANDOM.permutation(np.repeat([0, 1, 2], [150, 60, 30]))
DONOR = RANDOM.permutation(np.repeat([0, 1, 2, 3], [180, 20, 20, 20]))
TABLE = pd.DataFrame({"kind": KIND, "donor": DONOR})
ROWS = np.arange(240)
SEEDS = range(200)
#: Names for the labels 0, 1, 2, ... that sort in their order, backwards, and in no order.
NAMINGS = [lambda x: x, lambda x: -x, lambda x: np.char.add("c", (x * 37 % 1009).astype(str))]


def hits(samples, length=240):
    return np.bincount(np.concatenate([np.asarray(each) for each in samples]), minlength=length)


def is_as_expected(observed, chances, trials):
    """Tell whether counts fit the chance, or the mean number, that each has in one trial."""
    chances = np.broadcast_to(chances, np.shape(observed))
    spread = np.sqrt(trials * (chances % 1) * (1 - chances % 1))
    scores = (observed - trials * chances) / spread.clip(1e-6)
    return abs(scores).max() < 4.5 and stats.chi2.sf((scores**2).sum(), scores.size) > 1e-4


def is_even_within(sets, observed, trials):
    """Tell whether the rows of each set are drawn equally often."""
    sets = np.unique(sets, return_inverse=True)[1]
    means = np.bincount(sets, observed) / np.bincount(sets)
    return is_as_expected(observed, means[sets] / trials, trials)


def test_the_checks_notice_a_modest_bias():
    chances = np.linspace(0.2, 0.4, 240)
    assert not is_even_within(KIND, (RANDOM.random((200, 240)) < chances).sum(axis=0), 200)
    assert is_even_within(KIND, (RANDOM.random((200, 240)) < 0.3).sum(axis=0), 200)


@pytest.mark.parametrize("share_chunks", [None, 16])
@pytest.mark.parametrize(
    "options",
    [
        {"N": 60},
        {"N": 60, "strategy": "greedy"},
        {"N": 60, "strategy": "nested"},
        {"N": 150, "strategy": "nested", "oversample": True},
        {"per_cluster": 14, "strategy": "nested", "order": "shuffle"},
        {"per_cluster": 5, "oversample": True},
    ],
    ids=str,
)
def test_every_eligible_row_of_a_cluster_is_as_likely(options, share_chunks):
    strata = Strata(TABLE, where=ROWS % 7 > 0, exclude=ROWS % 11 == 0)
    observed = hits(strata.draw(share_chunks=share_chunks, rng=s, **options) for s in SEEDS)
    eligible = (ROWS % 7 > 0) & (ROWS % 11 > 0)
    assert not observed[~eligible].any()
    assert is_even_within((KIND * 4 + DONOR)[eligible], observed[eligible], len(SEEDS))


def capped(seed, **options):
    return balanced_indices(DONOR, per_cluster=20, rng=seed, **options)


CHAINS = {
    "where": lambda s: balanced_indices(KIND * 0, 16, where=capped(s), rng=s),
    "a list": lambda s: balanced_indices(KIND * 0, 16, where=[capped(s)], rng=s),
    "Strata": lambda s: Strata(KIND * 0, where=capped(s)).draw(16, rng=s),
    "split": lambda s: balanced_split(KIND * 0, {"a": 16, "b": 8}, where=capped(s), rng=s)["a"],
    "shared chunks": lambda s: balanced_indices(
        KIND * 0, 16, where=capped(s, share_chunks=8), share_chunks=8, rng=s
    ),
    "three draws": lambda s: balanced_indices(
        KIND * 0, 16, where=balanced_indices(KIND * 0, 40, where=capped(s), rng=s + 1), rng=s
    ),
    "batches": lambda s: next(iter_batches(ROWS, KIND * 0, 16, where=capped(s), rng=s))[0],
}


@pytest.mark.parametrize("chain", CHAINS)
def test_a_draw_from_a_draw_with_the_same_seed_favours_no_row_of_the_pool(chain):
    chances = np.where(DONOR == 0, 20 / 180, 1) * 16 / 80
    assert is_as_expected(hits(map(CHAINS[chain], SEEDS)), chances, len(SEEDS))


def test_a_draw_from_what_the_same_seed_left_favours_no_row():
    def rest(seed):
        taken = balanced_indices(DONOR, per_cluster={0: 160}, rng=seed)
        return balanced_indices(KIND * 0, 16, exclude=taken, rng=seed)

    chances = np.where(DONOR == 0, 20 / 180, 1) * 16 / 80
    assert is_as_expected(hits(map(rest, SEEDS)), chances, len(SEEDS))
    assert rest(5).seed == 5


@pytest.mark.parametrize("name", NAMINGS)
@pytest.mark.parametrize("strategy", ["blend", "equal", "proportional", "greedy", "nested"])
@pytest.mark.parametrize("N", [7, 21])
def test_clusters_that_are_alike_are_as_likely_to_go_without(N, strategy, name):
    strata = Strata(name(ROWS % 30))
    draws = (strata.draw(N, strategy=strategy, rng=s) for s in SEEDS)
    observed = hits((np.unique(drawn.indices % 30) for drawn in draws), 30)
    assert is_even_within(np.zeros(30), observed, len(SEEDS))


@pytest.mark.parametrize("name", NAMINGS)
@pytest.mark.parametrize("each", [3, 8, 13])
def test_a_nested_draw_is_even_over_the_second_column_in_every_branch(each, name):
    strata = Strata(pd.DataFrame({"kind": name(ROWS % 3), "donor": name(ROWS % 10)}))
    draws = [strata.draw(per_cluster=each, strategy="nested", rng=s).indices for s in SEEDS]
    counts = np.array([np.bincount(rows % 3 * 10 + rows % 10, minlength=30) for rows in draws])
    assert (counts.reshape(-1, 3, 10).sum(axis=2) == each).all()
    assert is_as_expected(counts.sum(axis=0), each / 10, len(SEEDS))
    assert abs(np.corrcoef(counts[:, :10].ravel(), counts[:, 10:20].ravel())[0, 1]) < 0.1


@given(
    st.lists(st.tuples(*[st.integers(0, 3)] * 3, st.integers(1, 30)), min_size=1, max_size=20),
    st.integers(1, 200),
)
def test_in_a_nested_draw_only_a_branch_with_no_more_rows_falls_behind(cells, N):
    table = pd.DataFrame([cell[:3] for cell in cells for _ in range(cell[3])])
    table["drawn"] = table.index.isin(balanced_indices(table, N, strategy="nested", rng=0))
    assert table.drawn.sum() == min(N, len(table))
    for depth in range(3):
        nodes = table.assign(root=0).groupby(["root", *range(depth + 1)]).drawn.agg(["sum", "size"])
        most = nodes.groupby(level=list(range(depth + 1)))["sum"].transform("max")
        assert ((nodes["sum"] >= most - 1) | (nodes["sum"] == nodes["size"])).all()


def test_a_nested_count_may_be_listed_by_first_value_or_be_the_smallest():
    def kinds(per_cluster):
        drawn = balanced_indices(TABLE, per_cluster=per_cluster, strategy="nested", rng=0)
        return np.bincount(KIND[drawn], minlength=3).tolist()

    assert [kinds(each) for each in (50, {0: 9, 2: 99}, "min")] == [
        [50, 50, 30],
        [9, 0, 30],
        [30, 30, 30],
    ]


FRACTIONS = [(0.8, 0.2), (0.5, 0.5), (0.7, 0.2, 0.1), (1 / 3,) * 3, (0.1, 0.3), (0.25,) * 4]


@given(
    st.lists(st.integers(1, 3) | st.integers(10, 60), min_size=1, max_size=40),
    st.sampled_from(FRACTIONS),
    st.integers(0, 99),
)
def test_fractions_hold_for_the_whole_and_for_each_cluster(sizes, fractions, seed):
    sizes = np.array([*sizes, *range(10, 50)])
    labels = np.repeat(np.arange(len(sizes)), sizes)
    split = balanced_split(labels, dict(enumerate(fractions)), rng=seed)
    exact = [Fraction(each).limit_denominator(100) for each in fractions]
    rounding_adds_up = sum(exact) < 1 or sum(round(f * len(labels)) for f in exact) == len(labels)
    for part, fraction in zip(split.values(), exact, strict=True):
        assert abs(len(part) - fraction * len(labels)) <= (0.5 if rounding_adds_up else 0.99)
        assert part.counts[sizes >= len(fractions)].all()
        assert (abs(part.counts - fraction * sizes)[sizes >= 10] <= 1).all()
    assert hits(split.values(), len(labels)).max() == 1
    assert sum(exact) < 1 or sum(map(len, split.values())) == len(labels)


@pytest.mark.parametrize("name", NAMINGS)
@pytest.mark.parametrize("fractions", [(0.8, 0.2), (0.55, 0.25, 0.2), (0.3, 0.2)])
def test_every_row_of_many_small_clusters_has_its_parts_fraction_as_its_chance(fractions, name):
    labels = name(np.repeat(np.arange(50), [7] * 30 + [8] * 10 + [1] * 10))
    splits = [balanced_split(labels, dict(enumerate(fractions)), rng=s) for s in SEEDS]
    for part, fraction in enumerate(fractions):
        assert {len(split[part]) for split in splits} == {round(300 * fraction)}
        assert is_as_expected(hits((split[part] for split in splits), 300), fraction, len(SEEDS))


@pytest.mark.parametrize("rest", [0.8, 0.5])
def test_small_groups_meet_the_fractions_of_many_small_clusters(rest):
    split = balanced_split(np.arange(700) // 7, {"a": rest, "b": 0.2}, groups=np.arange(700), rng=0)
    assert [len(part) for part in split.values()] == [700 * rest, 140]


@given(
    st.lists(st.integers(1, 3) | st.integers(3, 800), min_size=1, max_size=12),
    st.lists(st.integers(1, 10), min_size=2, max_size=3),
    st.sampled_from(["blend", "equal", "proportional", "greedy"]),
    st.sampled_from([0.3, 0.8, 1]),
)
def test_counts_are_met_and_a_large_part_has_every_cluster(sizes, weights, strategy, used):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    counts = [int(len(labels) * used * weight / sum(weights)) for weight in weights]
    if 0 in counts:
        return
    split = balanced_split(labels, dict(enumerate(counts)), strategy=strategy, rng=0)
    assert [len(part) for part in split.values()] == counts
    assert hits(split.values(), len(labels)).max() == 1
    if strategy != "greedy" and min(counts) >= len(sizes):
        assert all(part.counts[np.array(sizes) >= len(counts)].all() for part in split.values())


@pytest.mark.parametrize("name", NAMINGS)
def test_a_part_with_fewer_rows_than_clusters_favours_none(name):
    splits = [balanced_split(name(ROWS % 30), {"a": 6, "b": 12}, rng=s) for s in SEEDS]
    for part, count in {"a": 6, "b": 12}.items():
        observed = hits((split[part].indices % 30 for split in splits), 30)
        assert is_as_expected(observed, count / 30, len(SEEDS))


@pytest.mark.parametrize("name", NAMINGS)
def test_groups_that_are_alike_are_as_likely_to_be_held_out(name):
    parts, groups = {"train": 0.75, "test": 0.25}, ROWS // 12
    splits = (balanced_split(name(ROWS % 3), parts, groups=name(groups), rng=s) for s in SEEDS)
    observed = hits((np.unique(groups[split["test"]]) for split in splits), 20)
    assert is_as_expected(observed, 0.25, len(SEEDS))


MANY = RANDOM.permutation(np.repeat(np.arange(6), [2000, 1000, 500, 300, 150, 50]))
# Clusters differ in level and in spread, and so do chunks of 10 rows.
VALUES = MANY * 5 + RANDOM.normal(size=4000) * (1 + MANY) + np.repeat(RANDOM.normal(size=400), 10)
STRATA = Strata(MANY)
DRAWS = {
    "blend": lambda s: STRATA.draw(300, rng=s),
    "oversampled": lambda s: STRATA.draw(per_cluster=100, oversample=True, rng=s),
    "shared chunks": lambda s: STRATA.draw(600, share_chunks=10, rng=s),
    "a later part": lambda s: balanced_split(MANY, {"a": 900, "b": 300}, rng=s)["b"],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("draw", DRAWS)
def test_estimates_are_unbiased_and_their_intervals_cover(draw):
    samples = map(DRAWS[draw], range(400))
    means, errors = np.array([each.estimate_mean(VALUES[each]) for each in samples]).T
    assert stats.ttest_1samp(means, VALUES.mean()).pvalue > 1e-3
    assert 0.92 < np.mean(abs(means - VALUES.mean()) < 1.96 * errors) < 0.98


@pytest.mark.parametrize("per_cluster", [1, {**dict.fromkeys(range(5), 30), 5: 1}])
def test_clusters_with_one_sampled_row_do_not_shrink_the_error(per_cluster):
    samples = (STRATA.draw(per_cluster=per_cluster, rng=s) for s in range(400))
    means, errors = np.array([each.estimate_mean(VALUES[each]) for each in samples]).T
    assert np.mean(errors**2) > np.mean((means - VALUES.mean()) ** 2)


def test_too_few_shared_chunks_give_no_error_bar():
    sample = STRATA.draw(60, share_chunks=1000, rng=0)
    with pytest.warns(UserWarning, match="is NaN, because the clusters share chunks"):
        assert np.isnan(sample.estimate_mean(VALUES[sample]).standard_error)
    with pytest.raises(SamplingError, match="no row of the cluster"):
        STRATA.draw(3, rng=0).estimate_mean([1, 2, 3])


def classes_in_batches(labels, size, count, **options):
    """Return how many rows of each class, numbered as in ``labels``, each batch holds."""
    name = options.pop("name", NAMINGS[0])
    batches = iter_batches(labels, name(labels), size, n_batches=count, rng=0, **options)
    return np.array([np.bincount(rows, minlength=labels.max() + 1) for rows, _ in batches])


@pytest.mark.parametrize("name", NAMINGS)
@pytest.mark.parametrize(("classes", "size"), [(64, 8), (30, 7), (5, 2)])
def test_any_two_classes_meet_in_a_batch_as_often(classes, size, name):
    present = classes_in_batches(np.arange(640) % classes, size, 3000, name=name) > 0
    meetings = (present.T.astype(int) @ present)[np.triu_indices(classes, 1)]
    assert is_as_expected(meetings, meetings.mean() / 3000, 3000)


@pytest.mark.parametrize("name", NAMINGS)
@pytest.mark.parametrize("strategy", ["equal", "blend", "proportional", np.sqrt])
def test_rare_classes_meet_by_chance_and_all_keep_their_shares(strategy, name):
    sizes = np.array([3000, 600, *[20] * 40, *range(1, 40)])
    labels = np.repeat(np.arange(len(sizes)), sizes)
    held = classes_in_batches(labels, 16, 4000, strategy=strategy, name=name)
    blend = 1 / len(sizes) + sizes / sizes.sum()
    weights = {"equal": sizes**0, "blend": blend, "proportional": sizes}.get(strategy, sizes**0.5)
    due = np.outer(np.arange(1, 4001), 16 * weights / weights.sum())
    assert abs(held.cumsum(axis=0) - due).max() < 2
    present = held[:, 2:42] > 0
    meetings = (present.T.astype(int) @ present)[np.triu_indices(40, 1)]
    assert is_as_expected(meetings, meetings.mean() / 4000, 4000)


def test_ranks_hold_different_rare_classes_in_one_step():
    one, other = (
        classes_in_batches(np.arange(640) % 64, 8, 500, rank=rank, world_size=2) for rank in (0, 1)
    )
    assert (one * other).sum(axis=1).mean() == pytest.approx(1, abs=0.2)


def test_a_proportional_epoch_of_small_batches_holds_every_row_once():
    labels = np.repeat(np.arange(20), [145, 20, 16, 16, 16, 7, 4, 2, 2, 2, *[1] * 10])
    batches = iter_batches(ROWS, labels, 4, n_batches=60, strategy="proportional", rng=0)
    assert (hits(rows for rows, _ in batches) == 1).all()
