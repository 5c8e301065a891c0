"""`megasweep doctor`."""

from megasweep.commands.shared.arguments import config_parser, parse_config_arguments, plan_from
from megasweep.launchers.doctor import examine
from megasweep.launching.launch import require_launchable
from megasweep.launching.validating import describe, validated
from megasweep.terminal import say


def main(arguments: list[str]) -> int:
    parser = config_parser(
        "doctor",
        "Check this machine or a cluster with a sweep's own settings: the partition, the shared "
        "folder, the container, the GPU, torch.compile, Transformer Engine, the trainer and its "
        "flags, and an all-reduce. With launcher=slurm it submits a short job on two nodes.",
    )
    args = parse_config_arguments(parser, arguments)
    planned = plan_from(args)
    require_launchable(planned)
    planned = validated(planned)
    describe(planned.validation, say)
    planned.require_runs()
    healthy = True
    for finding in examine(planned, say):
        say(f"{'ok' if finding.ok else 'FAILED':8}{finding.subject}: {finding.detail}")
        healthy &= finding.ok
    return 0 if healthy else 1
