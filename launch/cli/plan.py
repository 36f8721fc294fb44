"""Estimate a config's memory, speed, time and cost, and suggest a layout. Several values for a key give a table."""

import json
from argparse import ArgumentParser

from keepstep.errors import UserError
from keepstep.launch.cli import config_help
from keepstep.launch.submit import compose
from keepstep.run.files import JsonDict
from keepstep.trainer.plan import estimate, render

EXAMPLES = ["model=llama3-70b hardware=h100 plan.tokens=1e12 plan.days=21", "model=llama3-8b hardware=h100,b200"]


def command(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    config_help.exit_if_asked(parser, argv)
    if not (members := compose.members([arg for arg in argv if arg != "--json"])):
        return 0
    plans: list[JsonDict] = []
    for config, name, overrides in members:
        try:
            plans.append({"name": name} | estimate.of(config, overrides))
        except UserError as error:
            if len(members) == 1:
                raise
            plans.append({"name": name, "fits": False, "problems": [str(error)]})
    if "--json" in argv:
        print(json.dumps(plans if len(plans) > 1 else plans[0], indent=2))
    else:
        print(render.several(plans) if len(plans) > 1 else render.one(plans[0]))
    return 0
