"""`megasweep explain`: show how one layout splits a model over its ranks."""

import dataclasses
from collections.abc import Mapping

import yaml

from megasweep.commands.shared.arguments import parse_config_arguments
from megasweep.commands.shared.one_run import Chosen, choose_run, key_of, one_run_parser
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.explaining.breakdown import breakdown_of, predicted_sections
from megasweep.sweeps.explaining.explanation import explain
from megasweep.sweeps.explaining.sections import Section, Table, headline, sections_of
from megasweep.terminal import print_json, print_table, say


def main(arguments: list[str]) -> int:
    parser = one_run_parser(
        "explain",
        "Show one layout: where its ranks are, how each tensor is split over them, which "
        "collectives follow, the random seeds, and where memory and time are predicted to go. "
        "+sharding.AXIS=MESH_AXIS adds a rule to the explanation, after a folder too. Nothing is "
        "launched or written.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every rank and group")
    args = parse_config_arguments(parser, arguments)
    chosen = choose_run(args, after_folder="sharding")
    chosen.run.require_megatron("explain")
    explanation = explain(chosen.run, _added_rules(chosen))
    breakdown = breakdown_of(chosen.run)
    if args.json:
        prediction = dataclasses.asdict(breakdown) if breakdown else None
        print_json(dataclasses.asdict(explanation) | {"prediction": prediction})
    else:
        say(f"{headline(explanation)}.")
        _print([*sections_of(explanation), *predicted_sections(breakdown)])
    return 0


def _added_rules(chosen: Chosen) -> Mapping[str, object]:
    if chosen.plan:
        settings, _ = chosen.plan.points[chosen.run.id]
        return settings.sharding
    rules: dict[str, object] = {}
    for override in chosen.overrides:
        axis = ".".join(key_of(override)[1:])
        try:
            value = yaml.safe_load(override.partition("=")[2])
        except yaml.YAMLError:
            axis = ""
        if not axis:
            raise UsageError(f"{override!r} is not a rule. Write one as +sharding.embed=[dp,cp].")
        rules[axis] = value
    return rules


def _print(sections: list[Section]) -> None:
    for section in sections:
        say(f"\n== {section.title} ==")
        for number, item in enumerate(section.content):
            if number and Table in (type(item), type(section.content[number - 1])):
                say("")
            if isinstance(item, Table):
                print_table(item.columns, item.rows)
            else:
                say(item)
