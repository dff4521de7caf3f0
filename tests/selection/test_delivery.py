"""The delivery policy, as a table of evidence and what must come of it."""

from dataclasses import replace

import pytest

from acclimate.adapters.base import Diagnosis
from acclimate.adapters.registry import ADAPTERS
from acclimate.selection.delivery import (
    Candidate,
    Evidence,
    GroupGains,
    Validation,
    best_candidate,
    deliver,
    failure,
    nothing_to_adapt,
)
from acclimate.selection.user_model import estimator_obstacle


def validated(name="bold", plain=0.0, selected=0.0, moved=0.1, allowance=0.01, margin=0.0):
    gains = {"plain": plain, "selected": selected, "moved": moved}
    return Candidate(name, name, validation=Validation(gains, allowance, margin))


SOUND = Evidence([Candidate("average", "averaging")])
BLOCKED = Candidate("blocked", "blocked", obstacle="it is not worth trying")

CASES = {
    "all is well": ({}, None),
    "training collapsed": ({"collapse": "The loss is not finite."}, "collapsed"),
    "nothing read the target": ({"candidates": [], "fallback": False}, "does not adapt"),
    "there is no target": ({"candidates": [], "has_target": False}, "no target"),
    "not worth trying": ({"candidates": [BLOCKED]}, "not worth trying"),
    "it wins under simulated shifts": ({"candidates": [validated()]}, None),
    "it loses with no shift": ({"candidates": [validated(plain=-0.02)]}, "did worse"),
    "it loses within noise": ({"candidates": [validated(plain=-0.02, allowance=0.03)]}, None),
    "it loses on average": ({"candidates": [validated(selected=-0.3)]}, "did worse"),
    "it wins within noise": ({"candidates": [validated(margin=0.05)]}, "not do clearly"),
    "a second one earns its place": ({"candidates": [BLOCKED, validated()]}, None),
    "blocked, but asked for": ({"candidates": [BLOCKED], "fallback": False}, None),
    "labels show harm": ({"by_labels": "hurt"}, "your labels"),
    "labels prove nothing": ({"by_labels": "unsure", "needs_proof": True}, "your labels"),
    "labels prove a gain": ({"by_labels": "helped", "needs_proof": True}, None),
    "labels outweigh an obstacle": ({"candidates": [BLOCKED], "by_labels": "unsure"}, None),
    "the user's predictions are beaten": ({"against_predictions": "helped"}, None),
    "they may be as good": ({"against_predictions": "unsure"}, "no labels have shown"),
    "they are better": ({"against_predictions": "hurt"}, "the better model"),
    "the user's estimator lives on a leak": ({"candidates": [BLOCKED], "leak": "'refund'"}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_evidence_decides(case):
    changes, objection = CASES[case]
    delivery = deliver(replace(SOUND, **changes))
    assert delivery.role == ("baseline" if objection else "adapted")
    assert objection is None or objection in delivery.reason


def test_the_first_candidate_to_earn_its_place_is_the_best_or_else_the_gentlest():
    loser, second, third = validated(plain=-0.5), validated("second"), validated("third")
    assert best_candidate([loser, second, third]) is second
    assert best_candidate([loser, BLOCKED]) is BLOCKED


SHIFTED = Diagnosis(500, is_shifted=True, overlap=0.02, changed_by_priors=0.1)


@pytest.mark.parametrize(
    ("changes", "tried"),
    [
        ({}, {"average", "priors"}),
        ({"target_items": 10}, set()),
        ({"is_shifted": False}, set()),
        ({"is_shifted": False, "priors_stated": True, "explained_by_priors": 1}, {"priors"}),
        ({"overlap": 0.2}, {"priors"}),
        ({"changed_by_priors": 0}, {"average"}),
        ({"changed_by_priors": 0, "priors_stated": True}, {"average", "priors"}),
    ],
)
def test_the_diagnosis_decides_what_is_worth_trying(changes, tried):
    diagnosis = replace(SHIFTED, **changes)
    worth = {name for name, adapter in ADAPTERS.items() if not adapter.obstacle(diagnosis)}
    assert (set() if nothing_to_adapt(diagnosis) else worth) == tried


@pytest.mark.parametrize(
    ("clear_lead", "has_flaw", "cause"),
    [(0.03, True, None), (0.04, True, "beats acclimate's"), (-0.12, False, "the mistakes")],
)
def test_the_users_estimator_is_replaced_only_if_it_has_the_flaw_and_knows_no_more(
    clear_lead, has_flaw, cause
):
    found = estimator_obstacle(0.035, clear_lead, has_flaw)
    assert found is None if cause is None else cause in found


def test_held_out_groups_pick_a_surer_win_and_fail_a_clear_loss():
    gains = (0.02, 0.03, 0.02), (0.1, 0.12, 0.11), (-0.05, -0.04, 0.0)
    slight, sure, loser = (Candidate("", "", on_groups=GroupGains(each)) for each in gains)
    assert best_candidate([loser, slight, sure]) is sure and "did worse" in failure(loser)
    assert not failure(replace(loser, on_groups=GroupGains(gains[2], is_further=True)))


def test_the_reason_is_about_the_candidate_whose_groups_the_report_shows():
    loser = Candidate("", "", on_groups=GroupGains((-0.05, -0.04, -0.05)))
    ahead = replace(BLOCKED, on_groups=GroupGains((0.2, -0.1, 0.05)))
    evidence = Evidence([loser, ahead])
    assert evidence.best is ahead and deliver(evidence).reason == BLOCKED.obstacle


def test_the_chance_for_one_more_group_follows_the_spread_of_their_gains():
    steady, mixed, losing = (0.1, 0.12, 0.11, 0.09), (0.2, -0.1, 0.05, -0.1), (-0.1, -0.12, -0.08)
    chances = [GroupGains(each).chance for each in (steady, mixed, losing)]
    assert chances == pytest.approx([1, 0.5, 0], abs=0.05)
