import dataclasses
import typing

import pytest
from pydantic import TypeAdapter

from megasweep.sweeps.spec.budget import BUDGET_FIELDS
from megasweep.sweeps.spec.flag_effects import FLAGS, FlagEffects, effect_of_setting, effects_of
from megasweep.sweeps.spec.model import Model
from megasweep.sweeps.spec.releases import table
from megasweep.sweeps.spec.settings import Settings, Train

RELEASED = [flag for flags in table().values() for flag in flags.values()]


def test_every_flag_of_every_release_has_a_line():
    assert {flag.name for flag in RELEASED} - set(FLAGS) == set()


def test_every_line_is_well_formed():
    adapter, sections = TypeAdapter(FlagEffects), typing.get_type_hints(Settings)
    for effects in FLAGS.values():
        assert adapter.validate_python(vars(effects)).affects != "unknown"
        if effects.setting:
            section, _, key = effects.setting.partition(".")
            assert section in sections
            assert not key or key in sections[section].__dataclass_fields__


def test_flags_that_set_the_same_argument_affect_the_same():
    by_argument = {}
    for flag in RELEASED:
        by_argument.setdefault(flag.dest, set()).add(FLAGS[flag.name].affects)
    assert [name for name, effects in by_argument.items() if len(effects) > 1] == []


def test_every_model_and_train_setting_is_the_home_of_its_flag():
    keys = {f"model.{field.name}" for field in dataclasses.fields(Model)}
    keys |= {f"train.{field.name}" for field in dataclasses.fields(Train)}
    homes = {effects.setting for effects in FLAGS.values()}
    budgets = {f"train.{name}" for name in BUDGET_FIELDS}  # these become other settings' flags
    assert keys - homes == {"model.name", "model.source", "model.gated", *budgets}
    assert {flag for flags in BUDGET_FIELDS.values() for flag in flags} <= FLAGS.keys()


@pytest.mark.parametrize(
    ("key", "effect"),
    [
        ("model.hidden_size", "model"),
        ("model.rotary_base", "training"),
        ("megatron.args.hybrid_layer_pattern", "model"),
        ("megatron.args.attention_output_gate", "model"),
        ("megatron.args.rotary_percent", "model"),
        ("megatron.args.moe_router_score_function", "training"),
        ("megatron.args.moe_token_dispatcher_type", "speed"),
        ("megatron.args.log_throughput", "nothing"),
        ("megatron.args.a_forks_own_flag", "unknown"),
        ("train.global_batch_size", "data"),
        ("train.micro_batch_size", "speed"),
        ("train.lr_decay_iters", "training"),
        ("data.digest", "data"),
        ("env.NCCL_ALGO", "speed"),
    ],
)
def test_what_a_setting_affects(key, effect):
    assert effect_of_setting(key) == effect


def test_a_value_and_a_forks_name_decide_what_the_line_does_not():
    assert effects_of("optimizer", "adam").is_predicted
    assert not effects_of("optimizer", "muon").is_predicted
    assert effects_of("use_megatron_fsdp").cpu_lacks
    assert not effects_of("use_megatron_fsdp", False).cpu_lacks
    assert effects_of("my_log_dir").path == "output folder"


def test_a_new_flag_of_a_known_family_is_left_out_like_the_others():
    assert effects_of("inprocess_new_timeout").rehearsal_lacks == "gpu"
    assert effects_of("fim_new_rate").rehearsal_lacks == "files"
    assert effects_of("use_new_fsdp").cpu_lacks == effects_of("use_megatron_fsdp").cpu_lacks
