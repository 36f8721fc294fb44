import bz2
import gzip
import json
import lzma
import re
import struct
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from transformers import AutoTokenizer
from xopen import xopen

from keepstep.errors import UserError
from keepstep.launch import cli
from keepstep.launch.records import configs
from keepstep.run.folder import RunFolder
from keepstep.trainer.config import Config, Data
from keepstep.trainer.data import encoder, prepare, readers, sources, tokenizer
from keepstep.trainer.data.tokens import Tokens
from keepstep.trainer.preprocess import prepare as launch
from tests.harness import SMALL, TEXT, flip_byte
from tests.models import save_tokenizer

ROWS = '{"text": "één\\n"}\n{"text": "two", "id": 2}\n'
CSV = 'id,text\n1,"één\n"\n2,two\n'
TOKENS = [*"één\n".encode(), 256, *b"two", 256]
TEXTS = [f"row {n} " * (n % 7 + 1) for n in range(200)]


def tokens_of(path, data=None, /, **settings):
    if data is not None:
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    config = Config(data=Data(**{"path": str(path), "cache_dir": str(path.parent / ".cache")} | settings))
    tokens = Tokens(launch.cache_of(config) / launch.ensure(config)[0])
    return tokens.read(0, tokens.count).tolist()


def as_parquet(texts, **options):
    parquet.write_table(pa.table({"Text": texts}), sink := pa.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        *(("a.jsonl", text) for text in ("\ufeff" + ROWS, ROWS.replace("}\n", "}\r\n"), ROWS.rstrip(), ROWS + "\n \n")),
        ("a.JSONL", ROWS.replace("text", "Text")),
        ("a.json", ROWS),
        ("a.json", json.dumps([json.loads(line) for line in ROWS.splitlines()], indent=2)),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n").replace("text", " Text") + ",\r\n"),
        ("a.csv", "sep=;\n" + CSV.replace(",", ";")),
        ("a.tsv", CSV.replace(",", "\t").rstrip()),
        ("a.jsonl.gz", gzip.compress(ROWS.encode(), mtime=0)),
        ("a.json.bz2", bz2.compress(ROWS.encode())),
        ("a.csv.xz", lzma.compress(CSV.encode())),
        ("a.jsonl.zst", pa.compress(ROWS.encode(), "zstd", asbytes=True)),
        ("a.jsonl.ZSTD", b"".join(pa.compress(row, "zstd", asbytes=True) for row in ROWS.encode().splitlines(True))),
        ("a.json", json.dumps([{"text": "één\n", "id": float("nan")}, {"text": "two", "id": 2**64}])),
        ("a.parquet", as_parquet(["één\n", "", "two"])),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_a_file_as_people_save_it_gives_the_same_tokens(tmp_path, monkeypatch, name, saved):
    monkeypatch.setattr(readers, "_BLOCK", 5)
    assert tokens_of(tmp_path / name, saved) == TOKENS


@pytest.mark.parametrize(
    ("name", "line", "said"),
    [
        ("a.jsonl", b'{"text": "a"', "not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "its keys: body"),
        ("a.jsonl", b'{"text": null}', "not a string"),
        ("a.jsonl", b'{"Text": "a", "TEXT": "b"}', "both"),
        ("a.jsonl", b"[1]", "not an object"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", '{"text": "é"}'.encode("latin-1"), "not UTF-8"),
        ("a.jsonl", b"[" * 10**5, "nested too deeply"),
        ("a.jsonl", b'{"prompt": "a", "completion": "b"}', "are mixed"),
        ("a.jsonl", b'{"messages": [{"role": "narrator", "content": "a"}]}', "the role 'narrator'"),
        ("a.jsonl", b'{"text": "' + b"a" * 10**6, "longer than 500,000"),
        ("a.json", b'{"text": "' + b"a" * 10**6, "longer than 500,000"),
        ("a.json", b'[{"text": "a"} {"text": "b"}]', "a comma or a ] is missing"),
        ("a.json", b'[{"text": "a"}', "cut short"),
        ("a.json", b"[" * 10**5, "nested too deeply"),
        ("a.csv", b"3,a,b", "has 3 cells"),
        ("a.csv", b'3,"a\n4,b', "not valid CSV"),
    ],
    ids=range(17),
)
def test_a_broken_line_is_named_and_leaves_nothing(tmp_path, monkeypatch, name, line, said):
    monkeypatch.setattr(readers, "MAX_RECORD", 500_000)
    monkeypatch.setattr(readers, "_TOO_LONG", "longer than 500,000")
    monkeypatch.setattr(sources, "PART_BYTES", max(30, len(line)))
    with pytest.raises(UserError, match=rf"{name}, line 3: .*{re.escape(said)}"):
        tokens_of(tmp_path / name, ("id,text\n1,a\n" if name == "a.csv" else ROWS).encode() + line)
    assert not list(tmp_path.glob(".cache/*"))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_a_compressed_file_that_is_cut_short_or_misnamed_is_refused(tmp_path, suffix):
    with xopen(path := tmp_path / f"a.jsonl.{suffix}", "w", threads=0) as file:
        file.write(ROWS)
    for damaged in (path.read_bytes()[:-5], ROWS.encode()):
        with pytest.raises(UserError, match=f"{path.name} cannot be read"):
            tokens_of(path, damaged)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_parts_give_the_tokens_of_the_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sources, "PART_BYTES", 700)
    lines = "\ufeff" + "".join(json.dumps({"text": text}) + "\r\n" for text in TEXTS)
    found = tokens_of(tmp_path / name, lines if name == "a.jsonl" else as_parquet(TEXTS, row_group_size=9))
    assert found == [token for text in TEXTS for token in (*text.encode(), 256)]
    assert len(list(tmp_path.glob(".cache/*/*.bin"))) > 5


def test_it_goes_on_from_the_last_batch_after_a_kill(tmp_path, monkeypatch):
    (path := tmp_path / "a.json").write_text(json.dumps([{"text": text} for text in TEXTS]))
    monkeypatch.setattr(encoder, "BATCH", 1000)
    seen = []

    class Dying(tokenizer.Bytes):
        def encode(self, texts):
            if len(seen) == 3:
                seen.append([])
                raise KeyboardInterrupt
            seen.append(texts)
            return super().encode(texts)

    job = prepare.Preparation.begin(tmp_path / "out", [path], Dying(), {}, None)
    with pytest.raises(KeyboardInterrupt):
        job.work(0, Dying())
    with (tmp_path / "out/tokens-00000.bin").open("ab") as shard:
        shard.write(b"half a batch")
    job.work(0, Dying()), job.finish()
    tokens = Tokens(tmp_path / "out")
    assert [text for texts in seen for text in texts] == TEXTS and tokens.read(0, tokens.count).tolist() == tokens_of(
        path
    )


def test_a_folder_a_glob_and_a_hugging_face_set_give_their_files_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hf")
    (folder := tmp_path / "set").mkdir()
    for name, line in zip(("a.jsonl", "b.jsonl"), ROWS.replace(', "id": 2', "").splitlines(), strict=True):
        (folder / name).write_text(line)
    (folder / "README.md").write_text("About this set")
    assert tokens_of(folder) == tokens_of(folder, path=f"{folder}/*.jsonl") == TOKENS
    assert tokens_of(folder, path=f"hf:{folder}") == TOKENS
    for litter in ("a.jsonl.bak", "cache-1f.arrow"):
        (folder / litter).write_text("old")
    assert tokens_of(folder) == TOKENS
    with pytest.raises(UserError, match="would be read as plain text"):
        tokens_of(folder / "a.jsonl.bak")
    (folder / "train.txt").touch(), (folder / "test.txt").touch()
    with pytest.raises(UserError, match="several splits"):
        tokens_of(folder)


def test_megatron_tokens_are_read_in_place(tmp_path):
    index = struct.pack("<9sQBQQ2i2q3q", b"MMIDIDX\0\0", 1, 4, 2, 3, 7, 4, 0, 28, 0, 1, 2)
    (tmp_path / "set.idx").write_bytes(index)
    np.array(TOKENS, "<i4").tofile(tmp_path / "set.bin")
    assert tokens_of(tmp_path / "set") == TOKENS and not list(tmp_path.glob(".cache/*/*.bin"))
    with pytest.raises(UserError, match="has the token 999"):
        tokens_of(tmp_path / "set.bin", np.full(11, 999, "<i4").tobytes())
    with pytest.raises(UserError, match="its index says 44"):
        tokens_of(tmp_path / "set.bin", bytes(36))


def test_a_long_text_gives_the_tokenizers_own_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_BLOCK", 200)
    folder = str(save_tokenizer(tmp_path / "bpe"))
    expected = AutoTokenizer.from_pretrained(folder).encode(TEXT.read_text() + "</s>")
    assert tokens_of(tmp_path / "a.txt", TEXT.read_bytes(), tokenizer=folder) == expected
    assert prepare.fingerprint([TEXT], tokenizer.load(folder)) != prepare.fingerprint([TEXT], tokenizer.Bytes())


def test_the_fingerprint_follows_the_contents_and_not_the_name(tmp_path):
    prints = []
    for name, text in (("a", "one"), ("b", "one"), ("c", "two")):
        (tmp_path / name).write_text(text)
        prints.append(prepare.fingerprint([tmp_path / name], tokenizer.Bytes()))
    assert prints[0] == prints[1] != prints[2]


def test_damaged_tokens_are_refused(tmp_path):
    tokens_of(tmp_path / "a.txt", "some text")
    next(tmp_path.glob(".cache/*/tokens-00000.bin")).write_bytes(b"ab")
    with pytest.raises(UserError, match="damaged"):
        tokens_of(tmp_path / "a.txt")


def test_prepared_data_of_format_1_opens(tmp_path):
    meta = {"format": 1, "tokens": 11, "dtype": "<u2", "shard_tokens": 4, "vocab_size": 257, "bos": None, "eos": 256}
    (tmp_path / "meta.json").write_text(json.dumps(meta))
    for number in range(3):
        np.array(TOKENS[4 * number :][:4], "<u2").tofile(tmp_path / f"tokens-{number:05d}.bin")
    assert Tokens(tmp_path).read(1, 10).tolist() == TOKENS[1:]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.tsv", "text\na,b\nc"),
        ("a.csv", 'text;"x, y, z"\na,b;\nc;'),
        ("a.jsonl", '{"text": "a,b"}\n\ufeff{"text": "c"}'),
    ],
)
def test_commas_and_marks_do_not_mislead(tmp_path, name, data):
    assert tokens_of(tmp_path / name, data) == [*b"a,b", 256, *b"c", 256]


def test_parquet_adds_no_keys_and_a_misspelt_column_is_refused(tmp_path):
    rows = [{"prompt": "a", "completion": "b", "more": [{key: 1}]} for key in "xy"]
    parquet.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    assert [row for _, row in readers.records(sources.Span(str(path), 0))] == rows
    with pytest.raises(UserError, match="system=sytem, but the first rows"):
        tokens_of(path, columns={"system": "sytem"})


def test_a_run_of_the_first_release_goes_on_with_data_that_is_now_refused(tmp_path, capfd, monkeypatch):
    args = ["run", *SMALL, f"data.cache_dir={tmp_path}/cache", "launcher=manual"]
    assert cli.dispatch([*args, f"run.dir={tmp_path}/old"]) == 0
    (meta,) = tmp_path.glob("cache/*/meta.json")
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"rules": None}))
    monkeypatch.setattr(encoder, "batches", mock.Mock(side_effect=UserError("a new rule")))
    assert cli.dispatch([*args, f"run.dir={tmp_path}/old"]) == 0
    assert cli.dispatch([*args, f"run.dir={tmp_path}/new"]) == 2 and "a new rule" in capfd.readouterr().err


@pytest.mark.parametrize("was_misread", [False, True])
def test_what_the_first_release_has_prepared_is_read_again_and_its_runs_keep_their_tokens(tmp_path, capfd, was_misread):
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text, "id": 1}) + "\n" for text in TEXTS))
    args = ["run", *SMALL, f"data.path={path}", f"data.cache_dir={tmp_path}/cache", "launcher=manual"]
    assert cli.dispatch([*args, f"run.dir={tmp_path}/old"]) == 0
    (folder,) = tmp_path.glob("cache/*")
    meta = json.loads((folder / "meta.json").read_text())
    (folder / "meta.json").write_text(json.dumps(meta | {"rules": None, "counts": {"rows": 200}}))
    if was_misread:
        flip_byte(folder / "tokens-00000.bin", 0)
    before, _ = (folder / "tokens-00000.bin").read_bytes(), capfd.readouterr()

    for command in (
        [*args, f"run.dir={tmp_path}/new"],
        [*args, f"run.dir={tmp_path}/old"],
        ["resume", f"{tmp_path}/old", f"data.path={path}"],
    ):
        assert cli.dispatch(command) == 0
    said = capfd.readouterr().err
    assert said.count("Tokenizing") == 1 and "Ignored: the column 'id'" in said
    assert ("as an earlier release has read it" in said) == was_misread
    old, new = (configs.read(RunFolder(tmp_path / name)).resolved.data for name in ("old", "new"))
    assert (old, new != old) == (folder.name, was_misread) and (folder / "tokens-00000.bin").read_bytes() == before
