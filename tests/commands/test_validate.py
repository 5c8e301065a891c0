"""`validate=`, with the real Megatron. Most tests share one import of it."""

import json
import re
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from megasweep.cli import main
from megasweep.launchers.command.wheel import provide_te_python, provide_wheel
from megasweep.launchers.validation.validator import Validator
from megasweep.launching import validating
from megasweep.launching.validating import validated_for_launch
from megasweep.sweeps import rules
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.tuning.screening import Screen
from megasweep.tuning.space import space_of
from megasweep.tuning.tuner import Tuner
from tests.helpers import megasweep, statuses, write
from tests.sweeps.rules.test_combinations import LATENT, REFUSED, SHARDED, overrides
from tests.sweeps.rules.test_layers import REFUSED_LAYERS
from tests.tuning.test_tuner import JOB, WIDE, Scripted, by_tp

pytestmark = pytest.mark.slow
BAD_FLAG = "+megatron.args.sharp_enabled_group=dp"  # no rule knows that it needs another flag
ITS_MESSAGE = "sharp_enabled_group is only valid when use_sharp is True"
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from megasweep.cli import main; "
WITHOUT_TORCH = [sys.executable, "-P", "-c", f"{WITHOUT_TORCH}sys.exit(main())"]


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    """With the wheels, and without earlier answers."""
    folder = tmp_path_factory.mktemp("cache")
    for wheel in filter(None, (provide_wheel(print), provide_te_python(print))):
        (folder / wheel.name).symlink_to(wheel)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEGASWEEP_CACHE", str(folder))
        patch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
        yield folder


@pytest.fixture(scope="module")
def validator(cache):
    with Validator(plan(["hardware=h100,b200,a100_80gb"]), print) as shared:
        yield shared


@pytest.fixture
def judge(validator):
    def judged(text, **changes):
        planned = plan(overrides(f"validate=true {text}"))
        assert planned.runs, planned.rejected
        runs = [replace(run, **changes) for run in planned.runs]
        return validator.validate(planned, runs, planned.starts)

    return judged


@pytest.fixture
def without_rules(monkeypatch):
    monkeypatch.setattr(rules, "SETTING_RULES", ())
    monkeypatch.setattr(rules, "LAYOUT_RULES", dict.fromkeys(rules.LAYOUT_RULES, ()))


@pytest.mark.parametrize(("sweep", "cure", "_", "message"), [*REFUSED, *REFUSED_LAYERS])
def test_megatron_agrees_with_the_rules(judge, without_rules, sweep, cure, _, message):
    assert message in next(iter(judge(sweep).refused))
    assert judge(f"{sweep} {cure}").refused == {}


@pytest.mark.parametrize(
    "sweep",
    [
        "model=deepseek_v3 gpus=512 parallel.pp=8 parallel.ep=64 parallel.layout=auto",
        "model=deepseek_v3 gpus=512 parallel.tp=2 parallel.pp=16 parallel.ep=32 "
        "parallel.layout=auto fp8=blockwise model.mtp_num_layers=0",
        "model=qwen3_235b_a22b gpus=256 parallel.tp=2 parallel.pp=2 parallel.ep=32",
        "model=gpt_oss_120b gpus=64 parallel.tp=2 parallel.pp=4 parallel.ep=8",
        "model=llama3_405b gpus=896 parallel.tp=8 parallel.pp=14",
    ],
)
def test_megatron_accepts_the_large_models(judge, sweep):
    usual = "preset=throughput train.global_batch_size=1024 parallel.dispatcher=alltoall"
    validation = judge(f"{usual} {sweep}")
    assert (validation.refused, validation.unchecked) == ({}, {})


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ("@ddp_bucket_size=big @my_trick=true", "invalid int value: 'big'; unrecognized arg"),
        ("@hierarchical_context_parallel_sizes=2", "assert args.context_parallel_size == prod"),
        ("@moe_router_group_topk=2", "moe_router_num_groups must be specified"),
        ("@ddp_num_buckets=2 @ddp_bucket_size=1000", "Cannot specify both"),
        ("@exp_avg_dtype=bf16", "exp_avg_dtype can only be fp32"),
        ("train.global_batch_size=60 gpus=4", "must be divisible|is not divisible by"),
        ("@sharp_enabled_group=dp", "only valid when use_sharp is True .parallel_state.py"),
        ("@apply_query_key_layer_scaling=true", "NVTE_APPLY_QK_LAYER_SCALING.*TransformerLayer"),
        (f"{SHARDED} @optimizer=sgd", "Only Adam.*distrib_optimizer.py"),
        ("train.lr_warmup_iters=99", "optimizer_param_scheduler.py"),
        ("@dataloader_fast_cache_load=true", "--data-cache-path must be provided"),
    ],
)
def test_each_stage_of_the_set_up_can_refuse(judge, without_rules, sweep, message):
    (reason,) = judge(f"parity=false {sweep}").refused
    assert re.search(message, reason), reason


@pytest.mark.parametrize(
    "sweep",
    [
        "model=llama3_70b gpus=1024 train.global_batch_size=2048 parallel.tp=8 parallel.pp=4 "
        "parallel.cp=1,2 parallel.vpp=5 parallel.sp=true parallel.tp_comm_overlap=true",
        "model=qwen3_30b_a3b hardware=b200 parallel.ep=8 preset=throughput "
        "parallel.dispatcher=alltoall fp8=none,hybrid,e4m3,current,blockwise,mxfp8,nvfp4",
        "model=mixtral_8x7b hardware=a100_80gb impl=te,local dtype=fp16,fp32 parallel.pp=2 "
        "parallel.ep=4 parity=true",
    ],
)
def test_real_sweeps_pass_every_check(judge, sweep):
    validation = judge(sweep)
    assert len(validation.asked) > 1
    assert (validation.refused, validation.unchecked) == ({}, {})


def test_each_run_has_its_own_gpu_and_variables(judge, without_rules):
    validation = judge(
        "parallel.tp=2 hardware=h100,b200 env.CUDA_DEVICE_MAX_CONNECTIONS=1,8 parity=false"
    )
    (refused,) = validation.refused.values()
    assert len(validation.asked) == 4
    assert [(run.hardware, *run.env.values()) for run in refused] == [("h100", "8")]


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [
        ("model=moe_tiny parallel.ep=2 @moe_token_dispatcher_type=flex", "DeepEP"),
        ("@nccl_communicator_config_path=/only/in/the/image.yaml", "No such file"),
        ("@tokenizer_type=HuggingFaceTokenizer @tokenizer_model=some/model", "is not loaded"),
        ("@use_checkpoint_args=true @load=/only/in/the/image", "the checkpoint decides"),
        ("@spec=[in_the_image,layer] @apply_query_key_layer_scaling=true", "NVTE_APPLY_QK"),
        ("@non_persistent_ckpt_type=local", "nvidia_resiliency_ext"),
        ("impl=local @apply_layernorm_1p=true", "torch LayerNorm"),
    ],
)
def test_an_error_about_this_machine_does_not_reject(judge, without_rules, sweep, cause):
    validation = judge(f"parity=false {sweep}")
    assert validation.refused == {}
    assert cause in next(iter(validation.unchecked))


def test_a_variable_that_an_image_may_set_does_not_reject(judge):
    sweep = "@apply_query_key_layer_scaling=true parity=false"
    assert "NVTE_APPLY_QK" in next(iter(judge(sweep).refused))
    assert "NVTE_APPLY_QK" in next(iter(judge(sweep, image="mine.sif").unchecked))


def test_a_check_creates_nothing(judge, tmp_path):
    loggers = f"@tensorboard_dir={tmp_path}/tb @wandb_project=p @log_progress=true"
    validation = judge(f"{loggers} @save={tmp_path}/saved @save_interval=2")
    assert (validation.refused, validation.unchecked) == ({}, {})
    assert list(tmp_path.iterdir()) == []


def test_a_refused_start_rejects_its_runs(validator):
    planned = plan(overrides("train.lr=0.001,0.002"))
    start = replace(planned.starts[0], argv=[*planned.starts[0].argv, "--fp16-lm-cross-entropy"])
    after = planned.after(validator.validate(planned, planned.runs, [start]))
    assert (after.runs, after.starts) == ([], [])
    assert [point.varied for point in after.rejected] == ["train.lr=0.001", "train.lr=0.002"]
    assert "its start, which parity=false does without: lm cross" in after.rejected[0].reasons[0]


FORK = """
    import os, socket, sys
    from megatron.core.transformer.transformer_block import TransformerBlock
    from megatron.training import arguments
    from megasweep.ranks import gpt

    try:
        import our_kernels
    except ImportError:
        our_kernels = None

    def has_kernels():
        return our_kernels is not None and our_kernels.__version__ > "2"

    def add_flags(parser):
        parser.add_argument("--trick")
        if our_kernels:
            parser.add_argument("--kernel-size")
        return parser

    def parse():
        args = arguments.parse_and_validate_args(extra_args_provider=add_flags)
        assert not hasattr(arguments, "was_here"), "another run's state"
        arguments.was_here = True
        assert args.trick != "bad", "the fork takes no bad trick"
        if args.trick == "exit":
            sys.exit("the fork gives up")
        if args.trick == "global":
            assert our_kernels, "it needs our kernels"
        if args.trick == "helper":
            is_ready = has_kernels()
            assert is_ready, "it needs recent kernels"
        if args.trick == "file":
            assert os.path.exists("/only/in/the/image"), "give it a table"
        if args.trick == "write":
            open("litter", "w")
        if args.trick == "socket":
            socket.socket(socket.AF_UNIX).bind("litter")
        if args.trick == "fine":
            build = TransformerBlock.__init__
            def build_and_count(block, *args, **kwargs):
                build(block, *args, **kwargs)
                assert len(block.layers) == block.config.num_layers, "layers are missing"
            TransformerBlock.__init__ = build_and_count
        if args.trick == "crash":
            os._exit(9)
        return args

    gpt.parse_and_validate_args = parse
    gpt.main()
"""


def test_a_fork_has_the_last_word_on_its_own_flags(tmp_path, capsys):
    write(tmp_path / "fork/pretrain_gpt.py", textwrap.dedent(FORK))
    tricks = "+megatron.args.trick=good,fine,bad,exit,global,helper,file,write,socket,crash"
    command = ["plan", "hardware=cpu", "megatron.path=fork", "parity=false", "validate=true"]
    assert main([*command, tricks, "+megatron.args.kernel_size=null,3", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)

    assert planned["validated"]
    assert {point["varied"]: point["reasons"][0] for point in planned["rejected"]} == {
        "megatron.args.trick=bad": "Megatron refuses it: the fork takes no bad trick "
        "(pretrain_gpt.py:25)",
        "megatron.args.trick=exit": "Megatron refuses it: SystemExit: the fork gives up "
        "(pretrain_gpt.py:27)",
    }
    unchecked = {run for entry in planned["could_not_be_checked"] for run in entry["runs"]}
    passed = [run["settings"] for run in planned["runs"] if run["id"] not in unchecked]
    assert sorted(settings["megatron.args.trick"] for settings in passed) == ["fine", "good"]
    assert len(unchecked) == 16
    assert [path.name for path in tmp_path.iterdir()] == ["fork"]


def test_a_checkout_that_does_not_import_here_cannot_be_validated(tmp_path, capsys):
    write(tmp_path / "broken/pretrain_gpt.py", "")
    write(tmp_path / "broken/megatron/__init__.py", "import nothing_here")
    assert main(["plan", "hardware=cpu", "megatron.path=broken", "validate=true"]) == 2
    assert "No module named 'nothing_here'); install" in capsys.readouterr().err


@pytest.mark.training
def test_run_launches_only_what_megatron_accepts_and_asks_once(tmp_path):
    sweep = ["hardware=cpu", "parity=false", "train.train_iters=2", f"{BAD_FLAG},null"]
    planned = plan(sweep)
    output = megasweep("run", *sweep).stdout

    assert "Megatron validated 2 runs, and refused 1." in output
    assert [(run["name"], run["status"]) for run in statuses(planned.out)] == [
        (planned.runs[1].name, "completed")
    ]
    assert ITS_MESSAGE in SweepFolder(planned.out).read().rejected[0].reasons[0]
    assert ITS_MESSAGE in (planned.out / "report.html").read_text()

    again = megasweep("run", *sweep, program=WITHOUT_TORCH).stdout
    assert "Megatron validated 1 run, and refused 1." in again
    assert "1 already completed and will not run again; nothing is left to launch" in again


def test_a_completed_run_is_not_put_to_megatron(validator):
    planned = plan([*JOB, "parallel.tp=1", "parallel.pp=1", BAD_FLAG, "validate=true"])
    assert validated_for_launch(planned, validator).runs == []
    folder = SweepFolder(planned.out)
    Scripted(folder, lambda run: 100, lambda run: 5).launch(planned.runs, None, 1, 0)
    assert validated_for_launch(planned, validator).runs == planned.runs


def test_auto_samples_a_large_grid_unless_the_sample_shows_refusals(validator, monkeypatch):
    monkeypatch.setattr(validating, "_SAMPLE", 3)
    grid = "parity=false train.seed=range(1,11)"
    validation = validated_for_launch(plan(overrides(grid)), validator).validation
    assert (len(validation.asked), [len(runs) for runs in validation.left_out.values()]) == (3, [7])

    planned = validated_for_launch(
        plan(overrides(f"{grid} @sharp_enabled_group=null,dp")), validator
    )
    assert (len(planned.validation.asked), len(planned.runs), len(planned.rejected)) == (20, 10, 1)


def test_tune_checks_layouts_as_it_comes_to_them(validator):
    """Megatron needs micro-batch x dp to divide this, which rules out the fastest layouts."""
    small = "+megatron.args.eval_global_batch_size=4"
    space = space_of([*JOB, WIDE, small, "parallel.recompute=auto", "tune.max_runs=3"])
    screen, folder = Screen(space, validator), SweepFolder(space.out)
    runner = Scripted(folder, by_tp, lambda run: 5)
    with folder.locked(print) as lock:
        Tuner(space, runner, lock, screen=screen).run()

    assert len(runner.launched) == 3
    assert max(run.micro_batch_size * run.dp for run in runner.launched) <= 4
    rejected = folder.read().rejected
    assert min(point.micro_batch_size * point.dp for point in rejected) > 4
    assert "eval_global_batch_size (4) must be divisible" in rejected[0].reasons[0]
    assert len(screen._seen) < len(space.options)


def test_tune_ends_at_once_if_megatron_refuses_the_job(validator):
    with pytest.raises(UsageError, match=f"Of 3 layouts, 3 .* none can run:\n.*{ITS_MESSAGE}"):
        Screen(space_of([*JOB, BAD_FLAG]), validator).require_one()


IN_IMAGE = [
    "launcher.container=apptainer",
    "image=docker://some/image",
    "megatron.path=/opt/nowhere",
]


@pytest.mark.parametrize("command", ["plan", "run", "explain", "export"])
@pytest.mark.parametrize(
    ("given", "fix"),
    [
        (IN_IMAGE, "/opt/nowhere is only in the image; give megatron.path a copy"),
        (["validate=true,false"], "validate cannot vary"),
    ],
)
def test_what_cannot_be_validated_is_an_error_with_true(command, given, fix, capsys):
    chosen = [] if given[0].startswith("validate") else ["validate=true"]
    assert main([command, "hardware=h100", *chosen, *given]) == 2
    assert fix in capsys.readouterr().err
    assert not Path("outputs").exists()


def test_rules_speak_for_a_release_that_is_not_here(capsys):
    command = ["plan", *overrides(f"{LATENT} megatron.version=0.12 validate=true"), "--json"]
    assert main([*command, "+megatron.args.no_rope_fusion=null,true"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert (len(planned["runs"]), len(planned["rejected"]), planned["validated"]) == (1, 1, False)
    assert "cannot speak for megatron.version=0.12" in planned["could_not_be_checked"][0]["reason"]


def test_without_torch_auto_says_so_and_true_is_an_error(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    planned = plan(["hardware=h100", "train.lr=0.0123"])
    with Validator(planned, print) as own:
        assert validated_for_launch(planned, own).runs == planned.runs
    assert "did not validate 1 run: PyTorch is not installed" in capsys.readouterr().out
    assert main(["plan", "hardware=h100", "train.lr=0.0123", "validate=true"]) == 2
    assert "megasweep[cpu]" in capsys.readouterr().err


def test_another_workload_refuses_to_be_validated(capsys):
    assert main(["plan", "workload=t5_encoder", "hardware=h100", "validate=true"]) == 2
    assert "validate=true works only with workload=megatron" in capsys.readouterr().err


def test_a_plain_plan_needs_no_torch_and_says_that_it_did_not_validate():
    command = ["plan", "hardware=h100", BAD_FLAG]
    assert "Megatron has not validated" in megasweep(*command, program=WITHOUT_TORCH).stdout


@pytest.mark.parametrize(
    ("sweep", "stand_ins", "note"),
    [
        ("hardware=cpu impl=te", True, "stand-in kernels"),
        ("hardware=cpu", False, None),
        ("hardware=h100", False, "preset=throughput"),
        (f"hardware=h100 {SHARDED}", False, None),
        ("hardware=h100 gpus=1", False, None),
    ],
)
def test_plan_says_what_its_table_rests_on(sweep, stand_ins, note, capsys):
    assert main(["plan", *overrides(sweep), "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert (planned["validated"], planned["runs"][0]["stand_in_kernels"]) == (False, stand_ins)
    assert [note in text for text in planned["notes"]] == [True] * bool(note)
    assert main(["plan", *overrides(sweep)]) == 0
    text = capsys.readouterr().out
    assert all(one in text for one in planned["notes"])
