from hypothesis import given
from hypothesis import strategies as st

from ctaod_dashboards.tradeoff import group_settings, pareto_front, recommend


def trial(tau1, score, fps=1, share=0.5, method="align-skip", status="finished"):
    metrics = {"mAP": score, "fps": fps, "update_share": share}
    return {"params": {"method": method}, "varied": {"tau1": tau1}, "status": status, "metrics": metrics}


@given(st.sets(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1))
def test_the_front_is_what_nothing_dominates(points):
    front = pareto_front(group_settings([trial(number, *point) for number, point in enumerate(points)]))
    expected = {a for a in points if not any(b != a and b[0] >= a[0] and b[1] >= a[1] for b in points)}
    assert {(setting.mean("mAP"), setting.mean("fps")) for setting in front} == expected


def test_the_recommendation_updates_least_among_the_nearly_best():
    trials = [trial(1, 0.300, share=1), trial(2, 0.297, share=0.3), trial(3, 0.28, share=0.1)]
    settings = group_settings([*trials, trial(0, 0.9, share=0, method="direct")])
    assert [recommend(settings, tolerance).varied["tau1"] for tolerance in (0, 0.005, 0.1)] == [1, 2, 3]


def test_a_setting_is_not_judged_on_only_the_streams_where_it_survived():
    trials = [trial(1, 0.9), trial(1, 0, status="failed"), trial(2, 0.9), trial(2, 0.1)]
    assert [(setting.varied, setting.mean("mAP")) for setting in group_settings(trials)] == [
        ({"tau1": 2}, 0.5)
    ]
