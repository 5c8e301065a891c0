"""The result of a search for loss, which is its JSON. docs/tuning.md has the fields."""

from megasweep.tuning.budget import Stop
from megasweep.tuning.loop import Ending
from megasweep.tuning.loss.candidates import Candidates, LossTrial
from megasweep.tuning.loss.dimensions import Interval
from megasweep.tuning.loss.policy import LossPolicy
from megasweep.tuning.loss.space import LossSpace
from megasweep.tuning.loss.standings import Standings
from megasweep.tuning.summary import Summary, stop_of


def summary_of(space: LossSpace, candidates: Candidates, ending: Ending[LossPolicy]) -> Summary:
    policy = ending.policy
    trials = [trial for own in policy.trials.of_candidate.values() for trial in own]

    def point(option: int) -> Summary:
        values = candidates.all[option].values
        return {
            "name": space.label(values),
            "settings": space.plain_values(values),
            "overrides": space.overrides(values),
        }

    def entrant(standings: Standings, option: int) -> Summary:
        counted = standings.counted(option)
        return point(option) | {
            "loss": standings.loss(option),
            "losses": [trial.loss for trial in counted],
            "tokens": counted[0].measured and counted[0].measured.tokens,
            "run_ids": [trial.run.id for trial in counted],
        }

    def search(task: int, standings: Standings) -> Summary:
        ranking = [entrant(standings, option) for option in standings.ranking]
        best = candidates.all[standings.ranking[0]].values if ranking else {}
        edges = {
            one.key: one.edge_at(best[one.key])
            for one in space.dimensions
            if best and isinstance(one, Interval)
        }
        return {
            "name": space.label(space.tasks[task]),
            "winner": next(iter(ranking), None),
            "ties": [entrant(standings, option) for option in standings.ties],
            "ranking": ranking,
            "edges": {key: end for key, end in edges.items() if end},
        }

    searches = [search(*pair) for pair in enumerate(policy.standings)]
    runs = [point(trial.key.option) | _trial(trial) for trial in trials]
    return {
        "objective": "loss",
        "out": str(space.folder.root),
        "device": space.job.hardware.device,
        "measure": policy.trials.measure,
        "searched_apart": [one.key for one in space.task_dimensions],
        "winner": searches[0]["winner"] if len(searches) == 1 else None,
        "searches": searches,
        "stop": stop_of(ending) | {"missing_repeats": policy.missing_repeats},
        "cost": {
            "runs": policy.budget.runs,
            "max_runs": space.job.tune.max_runs,
            "gpu_hours": policy.budget.hours,
            "max_gpu_hours": space.job.tune.max_gpu_hours,
            "steps": sum(run["steps"] for run in runs),
            "steps_in_full": sum(run["train_iters"] for run in runs),
        },
        "runs": runs,
        "rejected": [
            point(option) | {"reasons": [candidate.refusal]}
            for option, candidate in enumerate(candidates.all)
            if candidate.refusal
        ],
    }


def _trial(trial: LossTrial) -> Summary:
    state = trial.state
    return {
        "id": trial.run.id,
        "repeat": trial.key.repeat,
        "status": state.status,
        "outcome": trial.outcome,
        "loss": trial.loss,
        "steps": state.record.last_iteration or 0,
        "train_iters": trial.run.settings["train.train_iters"],
        "cause": state.record.cause,
        "log": state.log and str(state.log),
    }


def exit_code(summary: Summary) -> int:
    """Finding out that some settings diverge is the search's job, and no failure."""
    has_winners = all(search["winner"] for search in summary["searches"])
    was_halted = summary["stop"]["reason"] in (Stop.SETUP_ERROR, Stop.CANCELLED)
    return 0 if has_winners and not was_halted else 1
