"""`tandem plan`, from its flags to its exit status."""

import json
from dataclasses import asdict

from tandem.commands.plan.flags import PlanFlags
from tandem.commands.plan.planner import make_plan
from tandem.commands.plan.report import print_plan


def run_plan(flags: PlanFlags) -> int:
    plan = make_plan(flags)
    if flags.as_json:
        print(json.dumps(asdict(plan), indent=2))
    else:
        print_plan(plan)
    return 0 if plan.served and plan.fits else 1
