"""Hazards merge by mistake, also across processes, and advice fits its place."""

import pickle
from dataclasses import replace

import pytest
from helpers import all_rules

from fx_inplace_fix import Cause, Hazard, Kind, Place
from fx_inplace_fix.ir.causes import NEVER_REPAIRED
from fx_inplace_fix.ir.hazard import Carried, HazardLog, merged


def line(number):
    return Place("train.py", number)


WRITE = Hazard(Kind.OVERWRITTEN, Cause.INPLACE_OP, "h", "add_", line(2), "exp", line(1))
STEP = replace(WRITE, kind=Kind.OUTSIDE_WRITE, cause=Cause.OPTIMIZER_STEP, backward_at=line(9))


def test_the_log_says_which_hazards_are_new_and_counts_tensors():
    log = HazardLog()
    added = [log.add(replace(WRITE, tensor=name)) for name in ("a", "b", "a")]
    assert added == [True, False, False]
    assert log.hazards == [replace(WRITE, tensor="a", count=2)]


def test_a_write_is_one_hazard_for_each_saving_line():
    assert len(merged([WRITE, replace(WRITE, saved_at=line(0))])) == 2


def test_an_early_step_is_one_hazard_for_all_layers():
    layers = [replace(STEP, tensor=f"{i}.weight", saved_at=line(i)) for i in range(3)]
    assert merged(layers) == [replace(layers[0], count=3)]


def test_a_missing_detach_is_one_hazard_for_all_optimizers():
    carried = replace(STEP, cause=Cause.CARRIED_GRAPH, carried=Carried("state"))
    assert len(merged([carried, replace(carried, written_at=line(3))])) == 1


def test_hazards_from_other_processes_keep_their_count():
    sent = [pickle.loads(pickle.dumps(replace(WRITE, count=count))) for count in (2, 5)]
    assert merged(sent) == [replace(WRITE, count=5)]


def test_a_confirmed_hazard_replaces_a_possible_one():
    assert merged([replace(WRITE, possible=True), WRITE]) == [WRITE]


@pytest.mark.parametrize("rule", all_rules(), ids=lambda rule: rule.cause)
def test_advice_offers_conversion_only_where_it_helps(rule):
    in_a_loop = rule.advice(convertible=None)
    assert in_a_loop and "make_autograd_safe" not in in_a_loop and "outside_writes" not in in_a_loop
    if rule.cause in NEVER_REPAIRED:
        assert rule.advice("model") == in_a_loop and "copy_on_write" not in in_a_loop


def test_advice_names_the_submodule_to_convert():
    assert "make_autograd_safe(net.encoder)" in replace(WRITE, convertible="net.encoder").advice
