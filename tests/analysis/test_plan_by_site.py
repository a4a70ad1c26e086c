"""A plan says which repairs each site gets, whichever kind of trace it was made from."""

import pytest
from helpers import Residual, batch, comment_at

from fx_inplace_fix import analyze, diagnose
from fx_inplace_fix.ir.plan import OutOfPlace
from fx_inplace_fix.ir.site import place_at


def test_a_symbolic_trace_and_a_recorded_run_give_one_repair_at_one_site():
    model = Residual()
    with pytest.raises(RuntimeError), diagnose() as recorded:
        model(batch()).sum().backward()
    plans = [report.traces[0].plan.by_site for report in (analyze(model), recorded)]
    assert plans[0].keys() == plans[1].keys()
    for ((site, repairs),) in (plan.items() for plan in plans):
        assert "written" in comment_at(place_at(site.code, site.offset))
        assert list(map(type, repairs)) == [OutOfPlace]
