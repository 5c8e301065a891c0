"""`megasweep data`."""

import argparse
import shlex
from pathlib import Path

from rich.progress import Progress

from megasweep.analysis.formats import count
from megasweep.corpus.documents import Corpus
from megasweep.corpus.tokenizer import ByteTokenizer, Tokenizer
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.datasets import dataset_prefix, is_dataset, write_dataset
from megasweep.terminal import console, say


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="megasweep data",
        description="Tokenize text into PREFIX.bin and PREFIX.idx, for data.path=PREFIX. In a "
        ".jsonl file each line is a document; in any other, blank lines separate documents.",
    )
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="may be gzipped")
    add(
        "-o",
        "--output",
        metavar="PREFIX",
        help="default: the first file's path, without its ending",
    )
    add(
        "--tokenizer",
        default="openai-community/gpt2",
        metavar="NAME",
        help="a Hugging Face name, a folder, or `bytes` (default: %(default)s)",
    )
    add(
        "--json-key", default="text", metavar="KEY", help="where JSONL has the text (default: text)"
    )
    add("--force", action="store_true", help="replace a dataset that exists")
    return parser.parse_intermixed_args(arguments)


def main(arguments: list[str]) -> int:
    args = _parse(arguments)
    corpus = Corpus(args.files, args.json_key)
    default = Path(str(args.files[0]).removesuffix(".gz")).with_suffix("")
    into_folder = args.output and (args.output.endswith("/") or Path(args.output).is_dir())
    chosen = Path(args.output, default.name) if into_folder else args.output or default
    prefix = Path(dataset_prefix(str(chosen)))
    if is_dataset(str(prefix)) and not args.force:
        raise UsageError(f"{prefix}.bin exists. Choose another prefix with -o, or add --force.")
    outputs = {Path(f"{prefix}{ending}").resolve() for ending in (".bin", ".idx")}
    if any(file.resolve() in outputs for file in args.files):
        raise UsageError(
            f"{prefix}.bin or .idx is one of the inputs. Choose another prefix with -o."
        )
    tokenizer = ByteTokenizer() if args.tokenizer == "bytes" else Tokenizer(args.tokenizer)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with Progress(console=console(stderr=True)) as progress:
        bar = progress.add_task("Tokenizing", total=corpus.size)
        texts = corpus.documents(lambda done: progress.update(bar, completed=done))
        lengths = write_dataset(prefix, tokenizer.encode(texts), tokenizer.vocab_size)
    say(f"{prefix}.bin: {count(len(lengths), 'document')}, {count(sum(lengths), 'token')}")
    say(f"Train with: data.path={shlex.quote(str(prefix))} model.vocab_size={tokenizer.vocab_size}")
    return 0
