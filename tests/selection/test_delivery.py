"""The delivery policy, as a table of evidence and what must come of it."""

from dataclasses import replace

import pytest

from acclimate.adapters.base import Diagnosis
from acclimate.adapters.registry import ADAPTERS
from acclimate.selection.delivery import (
    Candidate,
    Checks,
    Evidence,
    GroupGains,
    Validation,
    best_candidate,
    deliver,
    failure,
    nothing_to_adapt,
)
from acclimate.selection.user_model import estimator_obstacle


def validated(name="bold", plain=0.0, skewed=0.0, moved=0.1, allowance=0.01):
    gains = {"plain": plain, "skewed": skewed, "moved": moved}
    return Candidate(name, name, validation=Validation(gains, allowance))


SOUND = Evidence([validated()], Checks("helped", 0.3, 0.1, 0.2, 0.7, 1))
BLOCKED = Candidate("blocked", "blocked", obstacle="it is not worth trying")
NETWORK = Candidate("trained", "training")
ASKED_FOR = {"fallback": False, "validates": False}


def checked(**checks):
    return {"checks": replace(SOUND.checks, **checks)}


CASES = {
    "all is well": ({}, None),
    "training collapsed": ({"collapse": "The loss is not finite."}, "collapse"),
    "nothing read the target": ({"candidates": [], **ASKED_FOR}, "no candidate"),
    "there is no target": ({"candidates": [], "has_target": False}, "no target"),
    "not worth trying": ({"candidates": [BLOCKED]}, "none earned"),
    "it loses with no shift": ({"candidates": [validated(plain=-0.02)]}, "none earned"),
    "it loses within noise": ({"candidates": [validated(plain=-0.02, allowance=0.03)]}, None),
    "it loses on average": ({"candidates": [validated(skewed=-0.3)]}, "none earned"),
    "it loses little on average": ({"candidates": [validated(skewed=-0.15)]}, None),
    "a second one earns its place": ({"candidates": [BLOCKED, validated()]}, None),
    "a network is not validated": ({"candidates": [NETWORK], "validates": False}, None),
    "the checks say hurt": (checked(word="hurt"), "hurt"),
    "hurt, despite stated priors": (checked(word="hurt") | {"priors_stated": True}, "hurt"),
    "hurt, but asked for": (checked(word="hurt") | {"fallback": False}, None),
    "blocked, but asked for": ({"candidates": [BLOCKED], **ASKED_FOR}, None),
    "the neighbours disagree": (checked(neighbour_gain=-0.2), "contradiction"),
    "they disagree with stated priors": (
        checked(neighbour_gain=-0.2) | {"priors_stated": True},
        None,
    ),
    "many labels move for nothing": (checked(grouping_gain=0.02), "sweeping change"),
    "few labels move": (checked(grouping_gain=0, changed=0.1), None),
    "they were implausible": (checked(grouping_gain=0, plausibility=0.2), None),
    "only the priors moved": (checked(grouping_gain=0, shift=0.1), None),
    "labels show harm": ({"by_labels": "hurt"}, "labels"),
    "labels prove nothing": ({"by_labels": "unsure", "needs_proof": True}, "labels"),
    "labels prove a gain": ({"by_labels": "helped", "needs_proof": True}, None),
    "labels outweigh the checks": (checked(word="hurt") | {"by_labels": "unsure"}, None),
    "the user's predictions are beaten": ({"against_predictions": "helped"}, None),
    "they may be as good": ({"against_predictions": "unsure"}, "unbeaten"),
    "they are better": ({"against_predictions": "hurt"}, "unbeaten"),
    "the user's estimator lives on a leak": ({"candidates": [BLOCKED], "leak": "'refund'"}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_evidence_decides(case):
    changes, rule = CASES[case]
    delivery = deliver(replace(SOUND, **changes))
    assert (delivery.role, delivery.rule) == ("baseline" if rule else "adapted", rule)


@pytest.mark.parametrize(
    "name", ["collapse", "no candidate", "none earned", "hurt", "contradiction", "sweeping change"]
)
def test_without_a_rule_some_case_is_delivered_wrongly(name):
    cases = [replace(SOUND, **changes) for changes, rule in CASES.values() if rule == name]
    assert any(deliver(evidence, without=name).role == "adapted" for evidence in cases)


def test_the_first_candidate_to_earn_its_place_is_the_best_or_else_the_gentlest():
    loser, second, third = validated(plain=-0.5), validated("second"), validated("third")
    assert best_candidate([loser, second, third]) is second
    assert best_candidate([loser, BLOCKED]) is BLOCKED


ON_VIEWS = ("contrastive", "centring")
SHIFTED = Diagnosis(500, is_shifted=True, overlap=0.02, outside=1, changed_by_priors=0.1)


@pytest.mark.parametrize(
    ("changes", "tried"),
    [
        ({}, {*ON_VIEWS, "ensemble", "scaling", "priors"}),
        ({"target_items": 10}, set()),
        ({"is_shifted": False}, set()),
        ({"can_validate": False}, set()),
        ({"is_shifted": False, "priors_stated": True, "explained_by_priors": 1}, {"priors"}),
        ({"overlap": 0.2}, {*ON_VIEWS, "priors"}),
        ({"trouble": 0}, {"priors"}),
        ({"outside": 0.5}, {*ON_VIEWS, "ensemble", "priors"}),
        ({"changed_by_priors": 0}, {*ON_VIEWS, "ensemble", "scaling"}),
    ],
)
def test_the_diagnosis_decides_what_is_worth_trying(changes, tried):
    diagnosis = replace(SHIFTED, **changes)
    worth = {name for name, adapter in ADAPTERS.items() if not adapter.obstacle(diagnosis)}
    assert (set() if nothing_to_adapt(diagnosis) else worth) == tried


@pytest.mark.parametrize(
    ("clear_lead", "has_flaw", "cause"),
    [(0.03, True, None), (0.04, True, "beats acclimate's"), (-0.12, False, "not have the flaw")],
)
def test_the_users_estimator_is_replaced_only_if_it_has_the_flaw_and_knows_no_more(
    clear_lead, has_flaw, cause
):
    found = estimator_obstacle(validated(), clear_lead, has_flaw)
    assert found is None if cause is None else cause in found


def test_held_out_groups_pick_a_surer_win_and_fail_a_clear_loss():
    gains = (0.02, 0.03, 0.02), (0.1, 0.12, 0.11), (-0.05, -0.04, 0.0)
    slight, sure, loser = (Candidate("", "", on_groups=GroupGains(each)) for each in gains)
    assert best_candidate([loser, slight, sure]) is sure and "lost" in failure(loser)
    assert not failure(replace(loser, on_groups=GroupGains(gains[2], is_further=True)))


@pytest.mark.parametrize(
    ("plain", "rival", "best"), [(-0.06, 0.02, 1), (-0.06, -0.02, 0), (0, 0.1, 0)]
)
def test_a_clear_lead_displaces_a_candidate_that_passed_by_its_allowance(plain, rival, best):
    both = [Candidate("", "", None, Validation({"plain": gain}, 0.1)) for gain in (plain, rival)]
    assert best_candidate(both) is both[best]
