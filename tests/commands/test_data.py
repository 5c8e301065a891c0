import gzip
import json

import pytest

from megasweep.cli import main
from megasweep.corpus.documents import Corpus
from megasweep.sweeps.spec.datasets import write_dataset
from tests.helpers import ask, megasweep, megatron_env, write

DOCUMENTS = ["Hello world\nagain", "Café"]
TEXT = "\n\n".join(DOCUMENTS) + "\n"
JSONL = "".join(
    json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS
)
SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", TEXT), ("a.jsonl", JSONL)], ids=["text", "jsonl"]
)
def test_documents_however_they_were_saved(tmp_path, name, text, saved):
    (tmp_path / name).write_bytes(SAVED[saved](text))
    corpus, progress = Corpus([tmp_path / name], "text"), []
    assert list(corpus.documents(progress.append)) == DOCUMENTS
    assert progress[-1] == corpus.size


@pytest.mark.slow
def test_megatron_reads_what_is_written(tmp_path, capsys):
    write(tmp_path / "my text.jsonl", JSONL)
    assert main(["data", "my text.jsonl"]) == 0
    assert "model.vocab_size=50257" in capsys.readouterr().out
    write_dataset(tmp_path / "wide", [[70_000, 1], [2]], 128_256)
    assert ask("read_dataset.py", ["my text", "wide"], megatron_env()) == [
        [[15496, 995, 198, 17776, 50256], [34, 1878, 2634, 50256]],  # GPT-2's BPE
        [[70_000, 1], [2]],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSONL.encode() + b"{broken", "line 3 is not a JSON object"),
        (b'{"body": "x"}', "--json-key. Valid choices: body"),
        (b'{"text": null}', "line 1 has null under 'text', not a string"),
        (b"\n", "no text"),
        (JSONL.encode("cp1252"), "Save it as UTF-8"),
        (gzip.compress(JSONL.encode())[:-12], "damaged gzip"),
    ],
    ids=["broken", "key", "null", "empty", "cp1252", "gzip"],
)
def test_bad_input_keeps_the_earlier_dataset(tmp_path, capsys, content, message):
    write_dataset(tmp_path / "a", [[1, 2]], 10)
    (tmp_path / "a.jsonl").write_bytes(content)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["data", "a.jsonl", "--force"]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_a_shard_is_known_by_its_content_and_a_dataset_is_not_replaced_unasked(tmp_path, capsys):
    write(tmp_path / "a.00", JSONL)
    assert [main(["data", "a.00", "-o", "tokens/"]) for _ in range(2)] == [0, 2]
    output = capsys.readouterr()
    assert "tokens/a.bin: 2 documents, 9 tokens" in output.out
    assert "--force" in output.err


@pytest.mark.slow
def test_a_missing_file_or_tokenizer(tmp_path, capsys):
    assert main(["data", "a.txt"]) == 2
    write(tmp_path / "a.txt", TEXT)
    assert main(["data", "a.txt", "--tokenizer", str(tmp_path)]) == 2
    error = capsys.readouterr().err
    assert "a.txt does not exist" in error
    assert "Cannot load the tokenizer" in error


@pytest.mark.training
def test_a_split_without_a_document_is_named_and_does_not_hang(tmp_path):
    write_dataset(tmp_path / "few", [[1, 2, 3] * 50] * 14, 256)
    job = ["run", "hardware=cpu", "data.path=few", "parity=false", "validate=false"]
    printed = megasweep(*job, expect=1).stdout
    assert "split=98,2,0 of 14 documents leaves none for validation" in printed
    assert "the valid split of" in printed
