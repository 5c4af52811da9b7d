import numpy as np
import pytest
from scipy import stats

from coins_jax.core.errors import UserError
from coins_jax.core.reporting.statistics import Counts, fleiss_kappa, paired_bootstrap, welch


def mean(sums):
    return sums[0] / sums[1]


def counts(values, order=slice(None)):
    keys = np.array([f"item {n}" for n in range(len(values))])
    return Counts(keys[order].tolist(), np.c_[values, np.ones(len(values))][order])


@pytest.mark.parametrize("shift", [0, 0.05, 0.1, 0.4])
def test_the_paired_bootstrap_agrees_with_scipy(shift):
    rng = np.random.default_rng(1)
    theirs = 10 * rng.standard_normal(400)
    ours = theirs + shift + rng.standard_normal((1, 400))
    shuffled = counts(theirs, rng.permutation(400))
    found = paired_bootstrap([counts(seed) for seed in ours], [shuffled], mean)
    differences = ours.mean(0) - theirs
    library = stats.bootstrap([differences], np.mean, method="percentile", rng=0)
    assert found.value == pytest.approx(differences.mean())
    assert found.interval == pytest.approx(library.confidence_interval, abs=0.01)
    assert found.p == pytest.approx(stats.ttest_rel(ours.mean(0), theirs).pvalue, abs=0.03)


def test_equal_systems_do_not_differ_and_other_test_sets_are_refused():
    run = counts([1, 0, 1, 1])
    assert paired_bootstrap([run], [run], mean) == (0, [0, 0], 1)
    for other in (counts([1, 0, 1]), run._replace(keys=[*run.keys[1:], "another"])):
        with pytest.raises(UserError, match="different test sets"):
            paired_bootstrap([run], [other], mean)


def test_welchs_interval_and_test_agree_with_scipy():
    ours, theirs = [68.8, 69.8, 66.4, 65.0, 71.8], [66.0, 61.2, 67.1]
    assert welch(ours).interval == pytest.approx(stats.ttest_1samp(ours, 0).confidence_interval())
    library = stats.ttest_ind(ours, theirs, equal_var=False)
    found = welch(ours, theirs)
    assert [*found.interval, found.p] == pytest.approx(
        [*library.confidence_interval(), library.pvalue]
    )


def test_p_counts_the_spread_between_seeds():
    noise = 0.1 * np.random.default_rng(0).standard_normal(400)
    theirs = [counts(np.zeros(400))]
    assert paired_bootstrap([counts(0.6 + noise), counts(8.6 + noise)], theirs, mean).p > 0.3
    assert paired_bootstrap([counts(4.6 + noise), counts(4.6 - noise)], theirs, mean).p < 0.01


def test_fleiss_kappa_of_the_textbook_example():
    """14 raters sort 10 subjects into 5 categories, in Wikipedia's worked example."""
    votes = [
        *([0, 0, 0, 0, 14], [0, 2, 6, 4, 2], [0, 0, 3, 5, 6], [0, 3, 9, 2, 0], [2, 2, 8, 1, 1]),
        *([7, 7, 0, 0, 0], [3, 2, 6, 3, 0], [2, 5, 3, 2, 2], [6, 5, 2, 1, 0], [0, 2, 2, 3, 7]),
    ]
    assert fleiss_kappa(np.array(votes)) == pytest.approx(0.210, abs=5e-4)
    assert fleiss_kappa(np.array([[3, 0], [0, 3]])) == 1
    assert fleiss_kappa(np.array([[3, 0], [3, 0]])) is None
