"""Fill in the script's template for one run."""

import contextlib
import json
import os
import re
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import jinja2

from megasweep.launchers.command import containers
from megasweep.launchers.command.nsys import nsys_script
from megasweep.launchers.command.tracking import tracking_options
from megasweep.launchers.command.trainer_command import default_env, uses_our_python
from megasweep.launchers.command.wheel import (
    PIP_OPTIONS,
    TE_REQUIREMENTS,
    needs_wheel,
    te_python_folder,
    wheel_folder,
)
from megasweep.launchers.exporting.carried import INSTALL_WHEEL, carried_files
from megasweep.launchers.exporting.shell import (
    Code,
    comment,
    directives,
    one_flag_a_line,
    with_run_dir,
    word,
)
from megasweep.launchers.slurm.site import (
    Options,
    Shape,
    Site,
    UnseenSite,
    as_flags,
    exporting_secrets,
)
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import write_atomically
from megasweep.sweeps.megatron.profiler_flags import uses_nsys
from megasweep.sweeps.spec.launch_values import FOLDERS, RUN_DIR, AnyJob, values_of, with_values
from megasweep.sweeps.spec.records import Job, Run
from megasweep.sweeps.spec.settings import Launcher
from megasweep.sweeps.spec.trainer import GPT_SCRIPT
from megasweep.sweeps.spec.versions import require_script
from megasweep.sweeps.store.folder import SweepFolder

Format = Literal["torchrun", "sbatch"]
_INSTALL_TE = " ".join(["pip install", *TE_REQUIREMENTS, *PIP_OPTIONS])


def script_for(
    folder: SweepFolder,
    run: Run,
    start: Job | None,
    launcher: Launcher,
    script_format: Format | None = None,
) -> str:
    """Return the run's script. `start` is the job that makes its starting checkpoint."""
    require_script(run)
    uses_sbatch = script_format == "sbatch" if script_format else launcher.name == "slurm"
    if run.image and launcher.container == "none":
        raise UsageError(f"{run.name} runs in an image. Add launcher.container=apptainer or pyxis.")
    if run.image and launcher.container == "pyxis" and not uses_sbatch:
        raise UsageError("Pyxis needs srun. Use --format sbatch, or launcher.container=apptainer.")
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        comment_start_string="{##",  # bash has ${#array[@]}
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update({f.__name__: f for f in (word, comment, one_flag_a_line, directives)})
    return templates.get_template("script.sh.j2").render(
        it=_Script(_named(run, folder), start and _named(start, folder), launcher, uses_sbatch),
        host_only=containers.host_only(run),
        install_wheel=INSTALL_WHEEL,
        install_te=_INSTALL_TE,
    )


def _named(job: AnyJob, folder: SweepFolder) -> AnyJob:
    """Fill in the job's names. Its folder is known only once the script runs."""
    return with_values(job, values_of(job, folder.home(job)) | {mark: mark for mark in FOLDERS})


def write_script(
    path: Path,
    folder: SweepFolder,
    run: Run,
    start: Job | None,
    launcher: Launcher,
    script_format: Format | None = None,
) -> None:
    """Write the run's script as an executable file."""
    content = os.fsencode(script_for(folder, run, start, launcher, script_format))
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    mode = path.stat().st_mode
    path.chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may run it


@dataclass(frozen=True)
class _Script:
    """The values that the template reads."""

    run: Run
    start: Job | None
    launcher: Launcher
    uses_sbatch: bool

    @cached_property
    def _site(self) -> Site:
        """If Slurm cannot say how many GPUs a node has, the hardware's config does."""
        if self.run.device == "cpu":
            return UnseenSite(self.launcher)
        if self.launcher.name == "slurm":
            with contextlib.suppress(UsageError):
                site = Site(self.launcher)
                site.options(site.shape(self.run))
                return site
        size = self.launcher.gpus_per_node or self.run.gpus_per_node or self.run.gpus
        return UnseenSite(replace(self.launcher, gpus_per_node=size))

    def nodes(self, job: Job) -> int:
        return self._site.shape(job).nodes

    @cached_property
    def _allocation(self) -> Shape:
        return Shape.covering(map(self._site.shape, (self.run, self.start or self.run)))

    @property
    def node_count(self) -> int:
        return self._allocation.nodes

    @property
    def is_started_by_hand(self) -> bool:
        """Whether the user starts the script on each of several nodes, for lack of srun."""
        return self.node_count > 1 and not self.uses_sbatch

    @cached_property
    def sbatch_options(self) -> Options:
        # With no supervisor, requeueing is left to the site.
        changes = {"job-name": self.run.name, "requeue": self.launcher.sbatch.get("requeue")}
        options = self._site.options(self._allocation, changes)
        if self.launcher.timeout_min is None:
            del options["time"]
        return exporting_secrets(options, self.run.secret_env)

    @property
    def setup(self) -> tuple[str, ...]:
        """The lines of launcher.setup, unless the run is local, where they are never run."""
        return self.launcher.setup if self.uses_sbatch or self.launcher.name == "slurm" else ()

    @property
    def srun_options(self) -> list[str]:
        pyxis = self._pyxis_options() if self.container == "pyxis" else []
        return [*as_flags(self._site.srun_options(self._allocation)), *pyxis, *self.launcher.srun]

    @property
    def container(self) -> str | None:
        return self.launcher.container if self.run.image else None

    @property
    def _own_folders(self) -> list[str]:
        """The script's variables that hold folders, which an image has to see."""
        optional = {"$start": self.start, "$wheel": self.wheel, "$te_python": self.te_python}
        return ["$run_dir", *(variable for variable, is_used in optional.items() if is_used)]

    @property
    def _mounts(self) -> list[str]:
        return containers.mounts_for(self.run.updated(argv=self.run_arguments), self.launcher, [])

    @property
    def output_folders(self) -> list[Path]:
        """The output folders in the user's flags, which must exist before they are mounted."""
        run = self.run.updated(argv=self.run_arguments)
        return containers.output_folders(run, self.launcher, []) if self.container else []

    def _pyxis_options(self) -> list[str]:
        own = ",".join(f"{folder}:{folder}" for folder in self._own_folders)
        given = "".join(f"{word(mount)}," for mount in self._mounts)
        return [
            f"--container-image={self.run.image}",
            Code(f'--container-mounts={given}"{own}"'),
            Code('--container-workdir="$run_dir"'),
            *containers.pyxis_writable(self.launcher),
        ]

    @property
    def apptainer(self) -> list[str]:
        """The options of `apptainer exec`, without the image."""
        given = containers.apptainer_options(self.run, self._mounts)
        own = [text for folder in self._own_folders for text in ("--bind", Code(f'"{folder}"'))]
        return [*given, *own, "--pwd", Code('"$run_dir"')]

    @cached_property
    def wheel(self) -> Path | None:
        return wheel_folder() if needs_wheel(self.run.checkout) else None

    @property
    def te_python(self) -> Path | None:
        jobs = (self.run, self.start or self.run)
        return te_python_folder() if any(job.uses_stand_in_kernels for job in jobs) else None

    @cached_property
    def carried(self) -> dict[str, str]:
        """The files to embed. Only an untracked checkout, on a GPU without an image, needs none."""
        # Python finds the checkout's Megatron only beside the script.
        is_elsewhere = self.run.script and str(Path(self.run.script).parent) != self.run.checkout
        needs_fixes = self.wheel or self.run.device == "cpu" or self.run.image or is_elsewhere
        return carried_files(self.run) if needs_fixes or self.run.tracking else {}

    @property
    def carried_folders(self) -> list[str]:
        return sorted({path.rpartition("/")[0] for path in self.carried} - {""})

    @property
    def trainer(self) -> list[str]:
        """The program that torchrun starts, and the options that precede Megatron's."""
        if not self.carried:
            return [self.run.script or f"{self.run.checkout}/{GPT_SCRIPT}"]
        words = [Code('"$code"'), "--device", self.run.device]
        if self.wheel:
            words += ["--wheel", Code('"$wheel"')]
        if self.run.checkout:
            words += ["--checkout", self.run.checkout]
        if self.run.script:
            words += ["--script", self.run.script]
        return words

    @property
    def run_options(self) -> list[str]:
        """The ranks' options that the start does not get."""
        recipe, folder = self.run.emulated_recipe, Code('"$run_dir"')
        emulation = ["--emulate-fp8", json.dumps(recipe)] if recipe else []
        return [*emulation, *tracking_options(self.run, folder, folder)]

    def kernels(self, job: Job) -> str:
        """Return the job's --te-python. A start may use Megatron's layers where its run has TE."""
        return '--te-python "$te_python" ' if job.uses_stand_in_kernels else ""

    @property
    def torchrun(self) -> list[str]:
        on_host = None if self.run.image else self.launcher.supervisor_python
        if python := self.launcher.python or on_host:
            return [python, "-m", "torch.distributed.run"]
        is_off_the_path = self.programs and "PATH" in self.run.env
        return [f"{self.programs}/torchrun" if is_off_the_path else "torchrun"]

    @property
    def programs(self) -> Path | None:
        """The folder of the torchrun that goes with the Python which megasweep would use."""
        folder = Path(sys.executable).parent
        is_ours = uses_our_python(self.run, self.launcher)
        return folder if is_ours and (folder / "torchrun").exists() else None

    @property
    def environment(self) -> list[str]:
        defaults = default_env(self.run, self.launcher, user="$UID")
        variables = {"OMP_NUM_THREADS": "1", **{k: Code(v) for k, v in defaults.items()}}
        variables |= {name: with_run_dir(value) for name, value in self.run.env.items()}
        if self.node_count == 1:  # the host's own name may not resolve
            variables.setdefault("GLOO_SOCKET_IFNAME", Code('"${GLOO_SOCKET_IFNAME:-lo}"'))
        lines = [f"{name}={word(value)}" for name, value in variables.items()]
        if self.carried and not self.wheel:  # the checkout's dataset indexer is compiled there
            lines.append('MEGASWEEP_CACHE="$run_dir/cache"')
        if self.launcher.devices and self.launcher.name == "local" and not self.uses_sbatch:
            devices = word(",".join(self.launcher.devices))
            lines += ["CUDA_DEVICE_ORDER=PCI_BUS_ID", f"CUDA_VISIBLE_DEVICES={devices}"]
        return lines

    @property
    def shared_start(self) -> str | None:
        """The sweep's own starting checkpoint, unless an image could not mount it."""
        path = self.run.flag("--pretrained-checkpoint")
        return None if self.container and re.search("[,:]", path or "") else path

    @property
    def run_arguments(self) -> list[str]:
        """The run's arguments, with paths in the sweep folder replaced by the script's own.

        Those paths are recognized by their ends, since the folder may have been moved.
        """
        in_home = re.compile(rf"/.*/runs/{self.run.id}/([\w-]+)", re.DOTALL)
        start = self.start and self.run.flag("--pretrained-checkpoint")

        def moved(text: str) -> str:
            if found := in_home.fullmatch(text):
                return Code(f'"$run_dir/{found[1]}"')
            return Code('"$start"') if text == start else with_run_dir(text)

        argv = self.run.argv
        if "--use-pytorch-profiler" in argv and "--tensorboard-dir" not in argv:
            argv = [*argv, "--tensorboard-dir", f"{RUN_DIR}/tensorboard"]  # traces go beside it
        return [moved(text) for text in argv]

    @property
    def nsys(self) -> str | None:
        return nsys_script(self.run, "$0") if uses_nsys(self.run) else None

    @property
    def start_arguments(self) -> list[str]:
        assert self.start is not None
        saved = self.start.flag("--save")
        return [
            Code('"$start"') if text == saved else with_run_dir(text) for text in self.start.argv
        ]
