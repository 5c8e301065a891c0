"""Pieces of logs, in the formats that trainers print."""

from tests.helpers import arguments_dump, iteration_line

ARGUMENTS = arguments_dump(
    data_parallel_size=2,
    fp8="hybrid",
    fp8_recipe="tensorwise",
    global_batch_size=8,
    hidden_size=64,
    params_dtype="torch.bfloat16",
    pipeline_model_parallel_size=1,
    seq_length=100,
    sequence_parallel=True,
    tensor_model_parallel_size=2,
    transformer_impl="transformer_engine",
    world_size=4,
)
STEPS = "".join(map(iteration_line, [1, 2, 3, 4], [4.0, 3.0, 2.0, 1.0], [900, 500, 100, 300]))
TRAINER = 'megasweep: trainer {"device": "cpu", "megatron": "0.19.2"}\n'


def memory(rank, peak):
    return f"[Rank {rank}] (after 2 iterations) memory (MB) | max allocated: {peak} | "


def validation(split, loss):
    values = f"lm loss value: {loss} | lm loss PPL: 7.0"
    return f" validation loss at iteration 4 on {split} set | {values} | \n"


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


DONE = "[after training is done] datetime: 2026-01-05 10:00:00 \n"
OOM = "[rank3]: torch.OutOfMemoryError: CUDA out of memory\n"
WATCHDOG = "[rank0]:[E105] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2)\n"
TIME_LIMIT = (
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-05T10:00 DUE TO TIME LIMIT ***\n"
)
