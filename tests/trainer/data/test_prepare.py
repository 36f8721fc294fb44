import json
import re

import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.harness import TEXT
from trainer.data import prepare, sources, tokenizer
from trainer.data.tokens import Tokens
from trainer.errors import UserError

ROWS = '{"text": "één\\n"}\n{"text": "two", "id": 2}\n'


def tokens_of(path, data, encoder=None):
    path.write_bytes(data)
    prepare.prepare(sources.find(str(path)), encoder or tokenizer.Bytes(), folder := path.with_suffix(".tokens"))
    tokens = Tokens(folder)
    return tokens.read(0, tokens.count).tolist()


@pytest.mark.parametrize(
    "saved",
    [ROWS, "\ufeff" + ROWS, ROWS.replace("}\n", "}\r\n"), ROWS.rstrip(), ROWS + "\n \n", ROWS.replace("text", "Text")],
)
def test_a_file_as_people_save_it_gives_the_same_tokens(tmp_path, monkeypatch, saved):
    monkeypatch.setattr(prepare, "SHARD_TOKENS", 4)
    assert tokens_of(tmp_path / "a.jsonl", saved.encode()) == [*"één\n".encode(), 256, *b"two", 256]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b'{"body": "a"}', "its keys: body"),
        (b'{"text": null}', "not a string"),
        (b"[1]", "not an object"),
        (b'{"text": "\\ud800"}', "surrogate"),
        ('{"text": "é"}'.encode("latin-1"), "not UTF-8"),
        (b"[" * 10**5, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_broken_line_is_named_and_leaves_nothing(tmp_path, line, said):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{re.escape(said)}"):
        tokens_of(tmp_path / "a.jsonl", ROWS.encode() + line)
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


def test_a_long_text_gives_the_tokenizers_own_tokens(tmp_path, monkeypatch):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train([str(TEXT)], vocab_size=400, special_tokens=["<end>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<end>").save_pretrained(tmp_path / "bpe")
    monkeypatch.setattr(sources, "_BLOCK", 200)
    encoder = tokenizer.load(str(tmp_path / "bpe"))
    expected = AutoTokenizer.from_pretrained(tmp_path / "bpe").encode(TEXT.read_text() + "<end>")
    assert tokens_of(tmp_path / "a.txt", TEXT.read_bytes(), encoder) == expected
    assert prepare.fingerprint([TEXT], encoder) != prepare.fingerprint([TEXT], tokenizer.Bytes())


def test_the_fingerprint_follows_the_contents_and_not_the_name(tmp_path):
    prints = []
    for name, text in (("a", "one"), ("b", "one"), ("c", "two")):
        (tmp_path / name).write_text(text)
        prints.append(prepare.fingerprint([tmp_path / name], tokenizer.Bytes()))
    assert prints[0] == prints[1] != prints[2]


def test_damaged_tokens_are_refused(tmp_path):
    tokens_of(tmp_path / "a.txt", b"some text")
    assert json.loads((tmp_path / "a.tokens/meta.json").read_text())["format"] == 1
    (tmp_path / "a.tokens/tokens-00000.bin").write_bytes(b"ab")
    with pytest.raises(UserError, match="damaged"):
        Tokens(tmp_path / "a.tokens")
