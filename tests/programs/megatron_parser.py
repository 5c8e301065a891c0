"""Pass [{gpus, argv}, ...] through Megatron's own parser and validation, as if on an H100."""

import contextlib
import io
import json
import os
import sys
import types

from megasweep.workloads import cpu_device, fixes

cpu_device.hide_gpu_libraries()
fixes.import_megatron()

import torch  # noqa: E402
from megatron.core.num_microbatches_calculator import ConstantNumMicroBatchesCalculator  # noqa: E402
from megatron.core.tokenizers.utils.build_tokenizer import vocab_size_with_padding  # noqa: E402
from megatron.training import arguments, training  # noqa: E402

torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=9, minor=0)
arguments.is_te_min_version = lambda *_: True  # asked for --fp4-format; TE cannot be loaded here


def judge(gpus, argv):
    os.environ["WORLD_SIZE"] = str(gpus)
    sys.argv = ["pretrain_gpt.py", *argv]
    args = arguments.validate_args(arguments.parse_args())
    arguments.core_transformer_config_from_args(args)
    ConstantNumMicroBatchesCalculator(
        args.global_batch_size, args.micro_batch_size, args.data_parallel_size, False, 0
    )
    args.padded_vocab_size = vocab_size_with_padding(args.vocab_size, args)
    return {**vars(args), "flops_per_sample": training.num_floating_point_operations(args, 1)}


answers = []
for question in json.load(sys.stdin):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            answers.append(judge(**question))
    except (AssertionError, ValueError, SystemExit) as error:
        answers.append({"error": repr(error)})
print(json.dumps(answers, default=str))
