"""What `${hydra:...}` and `${now:...}` give, since Hydra itself runs no job here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import MISSING, DictConfig, Node, OmegaConf

from megasweep.sweeps.config import trees
from megasweep.sweeps.config.hydra_internals import Choices, overrides_dirname
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.secrets import looks_secret
from megasweep.sweeps.spec import launch_values

_MARKS = {
    "job.id": launch_values.RUN_ID,
    "runtime.output_dir": launch_values.RUN_DIR,
    "run.dir": launch_values.RUN_DIR,
    "sweep.dir": launch_values.SWEEP_DIR,
}
DIRNAME = "job.override_dirname"
# These say where and how a sweep is launched, which must not enter a run's id.
_NOT_IN_DIRNAME = (
    *("out", "launcher", "validate", "rehearse", "rehearsal_ranks", "skip_oversized"),
    *("max_points", "filter", "trackers", "tracking", "tune"),
)
_ADVICE = "${run.name}, ${run.id} and ${run.dir} give each run's own name, id and folder."


@dataclass(frozen=True)
class HydraValues:
    hydra: DictConfig  # as Hydra composed it for the whole sweep
    choices: Choices
    of_sweep: Sequence[Override]  # as they were typed
    of_point: Sequence[Override]

    def register(self) -> None:
        OmegaConf.register_new_resolver("hydra", self._value, replace=True)

    def _value(self, path: str = "", *, _node_: Node) -> Any:
        is_out = _node_._get_full_key(None) == "out"  # it is the same for all runs
        if path == DIRNAME:
            return self._dirname(self.of_sweep if is_out else self.of_point)
        if path in ("run.dir", "sweep.dir") and is_out:
            return OmegaConf.select(self.hydra, path)
        if path in _MARKS:
            return _MARKS[path]
        group = path.removeprefix("runtime.choices.")
        if group != path and group in self.choices:
            return self.choices[group]
        if path in ("job.num", "sweep.subdir"):
            raise UsageError(
                f"${{hydra:{path}}} would change when the sweep is extended, and all of its runs "
                f"would then run again. {_ADVICE}"
            )
        value = trees.value_at(trees.plain(self.hydra), path, MISSING)
        is_whole_sweeps = path.startswith(("overrides", "runtime.choices"))
        if value == MISSING or isinstance(value, dict) or is_whole_sweeps or "${" in str(value):
            raise UsageError(f"${{hydra:{path}}} has no value for a run. {_ADVICE}")
        return value

    def _dirname(self, overrides: Sequence[Override]) -> str:
        """Write the overrides without the quotes and the second plus that `to_hydra` adds."""
        kept = [
            replace(o, input_line=str(o.input_line).replace("'", "").replace("++", "+", 1))
            for o in overrides
            if _tells_runs_apart(o.key_or_group, str(o.input_line).partition("=")[2])
        ]
        return overrides_dirname(kept, **trees.plain(self.hydra.job.config.override_dirname))


def _tells_runs_apart(key: str, value: str) -> bool:
    section, _, name = key.partition(".")
    is_secret = section == "env" and looks_secret(name, value.strip("'"))
    return not (section in _NOT_IN_DIRNAME or "${" in value or is_secret)


def register_now(moment: datetime) -> None:
    """Make `${now:...}` one moment for the whole sweep."""

    def now(*pattern: object) -> str:
        if not pattern:
            raise UsageError("${now:} needs a format, as in ${now:%Y-%m-%d_%H-%M-%S}.")
        return moment.strftime(",".join(map(str, pattern)))

    OmegaConf.register_new_resolver("now", now, replace=True)
