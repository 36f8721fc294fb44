"""What a row holds is trained, is context, or is named as ignored."""

import json
import os

import datasets
import pandas as pd
import pytest

from keepstep.launch import cli
from keepstep.trainer.data import notes, readers, rows
from keepstep.trainer.data.readers import Block
from keepstep.trainer.data.rows import Completion
from keepstep.trainer.data.sources import Span
from tests.harness import keepstep
from tests.models import save_tokenizer

PLAIN = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
PLAIN += "{{ 'a:' if add_generation_prompt }}"
TIDE = {"name": "tide", "description": "Its height", "parameters": {"type": "object", "properties": {"port": {}}}}
CALL = {"name": "tide", "arguments": {"port": "Brest"}}


def user(text, **more):
    return {"role": "user", "content": text, **more}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"), PLAIN)


@pytest.fixture
def run(tokenizer, tmp_path, capfd):
    def command(action, data, *overrides, name="a.jsonl", template=None, code=0):
        """All that `keepstep data` prints of a list of rows, or of a file's text."""
        if data is not None:
            (tmp_path / name).write_text(data if isinstance(data, str) else "\n".join(map(json.dumps, data)))
        if template:
            (tmp_path / "template").write_text(template)
            overrides += (f"data.chat_template={tmp_path}/template",)
        where = f"data.path={tmp_path / name}", f"data.tokenizer={tokenizer}", f"data.cache_dir={tmp_path}/cache"
        returned = cli.dispatch(["data", action, *where, "data.seq_len=900", *overrides])
        printed = "".join(capfd.readouterr())
        assert returned == code, printed
        return printed

    return command


def shown(row):
    """A parsed row in short, with what is trained in braces."""
    if isinstance(row, Completion):
        return f"{row.prompt}{{{row.completion}}}"
    texts = ((m["content"], m["role"] == "assistant" and m.get("weight", 1)) for m in row.messages)
    return "|".join(f"{{{text}}}" if is_trained else text for text, is_trained in texts)


def gpt(text):
    return {"from": "gpt", "value": text}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, "Q{good}"),
        ({"prompt": "Q", "chosen": "Q good", "rejected": "Q bad"}, "Q{ good}"),
        ({"chosen": "The sky is blue", "rejected": "The sky is big"}, "The sky is{ blue}"),
        (
            {"chosen": "\n\nHuman: Q\n\nAssistant: It is a", "rejected": "\n\nHuman: Q\n\nAssistant: It is b"},
            "\n\nHuman: Q\n\nAssistant:{ It is a}",
        ),
        ({"prompt": [user("Q")], "chosen": [bot("good")], "rejected": [bot("bad")]}, "Q|{good}"),
        ({"prompt": "Q", "chosen": [bot("good")], "rejected": [bot("bad")]}, "Q|{good}"),
        (
            {
                "chosen": [user("Q"), bot("a"), user("R"), bot("good")],
                "rejected": [user("Q"), bot("a"), user("R"), bot("bad")],
            },
            "Q|a|R|{good}",
        ),
        (
            {
                "prompt": "Q",
                "chosen": [user("Q"), bot("good")],
                "rejected": [user("Q"), bot("bad")],
                "messages": [user("Q"), bot("bad")],
            },
            "Q|{good}",
        ),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}, gpt("a"), user("R")],
                "chosen": gpt("good"),
                "rejected": gpt("bad"),
            },
            "Q|a|R|{good}",
        ),
        ({"instruction": "Q", "input": "I", "chosen": "good", "rejected": "bad"}, "Q\n\nI|{good}"),
        ({"instruction": "Q", "output": ["good", "bad"]}, "Q|{good}"),
        ({"system": "S", "question": "Q", "chosen": "good", "rejected": "bad"}, "S|Q|{good}"),
        (
            {
                "input": {"messages": [user("Q")]},
                "preferred_output": [bot("good")],
                "non_preferred_output": [bot("bad")],
            },
            "Q|{good}",
        ),
        ({"messages": [user("Q"), bot("good")], "rejected_response": "bad"}, "Q|{good}"),
        ({"prompt": "Q", "response_0": "bad", "response_1": "good", "better_response_id": 1}, "Q{good}"),
        ({"question": "Q", "response_j": "good", "response_k": "bad"}, "Q|{good}"),
        ({"prompt": "Q", "completion": "bad", "label": False}, ""),
        ({"messages": [user("Q"), bot("bad")], "label": "False"}, ""),
        ({"instruction": "Q", "output": "bad", "kto_tag": 0, "label": "math"}, ""),
        ({"prompt": "Go", "chosen": "Go on", "rejected": "bad"}, "Go{Go on}"),
        ({"messages": [user("Q"), bot("a"), user("R"), bot("good")], "rejected_response": "bad"}, "Q|{a}|R|{good}"),
    ],
)
def test_of_preference_data_no_rejected_reply_is_trained(record, expected):
    row, said = rows.parse(record, {})
    assert shown(row) == expected
    assert any("examples/huggingface" in notes.text(note) for note in said)


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        *(
            ({"messages": [user("Q"), bot("a", **{key: off}), user("R"), bot("b", **{key: not off})]}, {}, "Q|a|R|{b}")
            for key, off in (
                ("train", False),
                ("training", False),
                ("loss", False),
                ("loss_weight", 0.0),
                ("masked", True),
            )
        ),
        ({"messages": [user("Q"), bot([{"type": "text", "value": "a", "train": False}])]}, {}, "Q|a"),
        (
            {"messages": [user([{"type": "text", "value": "Q"}]), bot([{"type": "output_text", "text": "a"}])]},
            {},
            "Q|{a}",
        ),
        ({"input": "Q", "output": "a"}, {}, "Q|{a}"),
        ({"query": "Q", "response": "a"}, {}, "Q|{a}"),
        ({"instruction": "Q", "output": json.dumps([bot("a")])}, {}, f"Q|{{{json.dumps([bot('a')])}}}"),
        ({"prompt": "Q", "completion": '[{"from": "NYC"}]'}, {}, 'Q{[{"from": "NYC"}]}'),
        ({"prompt": "Q", "completion": str([user("a")])}, {}, f"Q{{{[user('a')]}}}"),
        ({"prompt": "Q", "completion": "a", "chosen": True, "rejected": False}, {}, "Q{a}"),
        ({"instruction": "Q", "output": "a", "system": False, "functions": ["main"], "label": 0}, {}, "Q|{a}"),
        ({"messages": [user("Q"), bot("a", weight=float("nan")), user("R")], "response": 200}, {}, "Q|{a}|R"),
        ({"messages": f"[{user('} {')} {bot('a')}]"}, {}, "} {|{a}"),
        (
            {
                "instruction": "R",
                "output": "b",
                "history": "[array(['Q', 'a'], dtype=object)\n array(['S', 'c'], dtype=object)]",
            },
            {},
            "Q|{a}|S|{c}|R|{b}",
        ),
        ({"messages": [user("Q"), bot("a"), *[{"role": "tool_call", "content": CALL}] * 2]}, {}, "Q|{a}"),
        ({"input": "Q", "output": "a"}, {"instruction": "input"}, "Q|{a}"),
        ({"context": "Q", "response": "a"}, {"instruction": "context"}, "Q|{a}"),
        ({"question": "Q", "answer": "a"}, {}, "Q|{a}"),
        ({"messages": [user("Q")], "response": "a"}, {}, "Q|{a}"),
        ({"instruction": "Q", "input": float("nan"), "system": float("nan"), "output": 42}, {}, "Q|{42}"),
        ({"instruction": "Q", "input": 0, "output": True}, {}, "Q\n\n0|{True}"),
        ({"instruction": "Q", "output": {"é": [1]}}, {}, 'Q|{{"é": [1]}}'),
        ({"messages": [user("Q"), bot(4.5)]}, {}, "Q|{4.5}"),
        ({"prompt": str([user("It's")]), "completion": str([bot("a")])}, {}, "It's|{a}"),
        ({"messages": f"[{user('Q')}\n {bot('a')}]"}, {}, "Q|{a}"),
        ({"instruction": "R", "output": "b", "history": "[('Q', 'a')]"}, {}, "Q|{a}|R|{b}"),
        ({"prompt": "Q", "completion": "a", "label": True}, {}, "Q{a}"),
        ({"prompt": "Q", "completion": "a", "label": 0}, {"label": ""}, "Q{a}"),
        ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, {"completion": "rejected"}, "Q{bad}"),
    ],
)
def test_marks_columns_and_cells_mean_what_they_do_elsewhere(record, columns, expected):
    assert shown(rows.parse(record, columns)[0]) == expected


def test_a_documents_label_drops_nothing():
    assert rows.parse({"text": "a", "label": 0}, {}) == (Block("a"), {"ignored: the column 'label'"})


@pytest.mark.parametrize(
    ("reply", "more"),
    [
        ({"function_call": CALL | {"arguments": json.dumps(CALL["arguments"])}}, {"functions": [TIDE]}),
        (
            {"tool_calls": [{"function": CALL | {"arguments": json.dumps(json.dumps(CALL["arguments"]))}}]},
            {"tools": TIDE},
        ),
        ({"tool_calls": json.dumps([CALL])}, {"tools": json.dumps(json.dumps([TIDE]))}),
        (
            {"tool_calls": [{"name": "tide", "parameters": CALL["arguments"]}]},
            {"tools": [{"type": "function", **TIDE}]},
        ),
        ({"role": "tool_call", "content": json.dumps(CALL)}, {"tools": str([TIDE])}),
        (
            {"content": [{"type": "tool_use", "name": "tide", "input": CALL["arguments"]}]},
            {"tools": [{"name": "tide", "description": "Its height", "input_schema": TIDE["parameters"]}]},
        ),
    ],
)
def test_tools_in_older_and_looser_forms_give_the_same_conversation(reply, more):
    result = {"role": "function", "content": {"metres": 4}}
    talk, said = rows.parse({"messages": [user("Q"), {"role": "assistant", **reply}, result], **more}, {})
    assert talk.tools == [{"type": "function", "function": TIDE}] and not said
    assert [call["function"] for call in talk.messages[1]["tool_calls"]] == [CALL]
    assert (talk.messages[2]["role"], talk.messages[2]["content"]) == ("tool", '{"metres": 4}')


def test_two_results_make_one_turn_for_a_template_that_insists_on_alternating(run):
    strict = "{% for m in messages %}{{ raise_exception('no') if (m.role == 'user') != (loop.index0 % 2 == 0) }}"
    results = [{"role": "tool", "content": text} for text in ("4 m", "3 m")]
    record = {"messages": [user("Q"), bot("", tool_calls=[CALL, CALL]), *results, bot("a")], "tools": [TIDE]}
    printed = run("preview", [record], template=strict + "[{{ m.content }}]<|end|>{% endfor %}")
    assert "[<tool_response>\n4 m\n</tool_response>\n<tool_response>\n3 m\n</tool_response>]" in printed
    assert "[You may call these tools." in printed


def test_all_that_is_left_out_is_named_once_with_its_count(run):
    named = [user("Q", name="Ann"), bot("a", reasoning_content="Let me think it over."), user("Thanks")]
    data = [{"messages": named, "id": 7, "source": ""}, {"messages": [user("Q"), bot("a")], "id": 8}]
    said = run("prepare", data)
    assert "Ignored: the column 'id': 2 of 2 rows" in said and said.count("'id'") == 1 and "source" not in said
    for what in (
        "the message key 'name'",
        "the message key 'reasoning_content'",
        "the messages after the last trained reply",
    ):
        assert f"Ignored: {what}: 1 of 2 rows" in said
    assert said.splitlines()[2:] == run("prepare", data).splitlines()[1:]  # from the cache
    assert "'name'" not in run("prepare", data, template=PLAIN.replace(":{{", ":{{ m.name }}{{", 1))


def test_keys_deep_in_a_conversation_are_named_too(run):
    result = {"type": "tool_result", "content": "4 m", "is_error": True}
    turns = [
        user("Ann of the ford", name="Ann of the ford"),
        bot("", tool_calls=[CALL | {"note": "x"}]),
        user([result], lang="en"),
    ]
    said = run("prepare", [{"messages": [*turns, user("And?", secret="s"), bot("a")]}])
    assert all(f"'{key}'" in said for key in ("name", "note", "is_error", "lang", "secret"))


def test_keys_that_are_data_give_a_bounded_report(run):
    said = run("prepare", [{"text": "a", f"key {number}": 1} for number in range(500)])
    assert len(said.splitlines()) < notes.MOST + 10 and "further columns or keys: 400 of 500" in said


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "<s>Dry.</s>\n"}, "⟦<s>Dry.</s>⟧"),
        ({"prompt": "<s>Q", "completion": "a</s>\n"}, "<s>Q⟦a</s>⟧"),
        ({"messages": [user("<s>Q"), bot("a<|end|>")]}, "<s>u:Q<|end|>a:⟦a<|end|>⟧"),
        ({"instruction": "<s>Q", "output": "a</s>"}, "<s>u:Q<|end|>a:⟦a<|end|>⟧"),
    ],
)
def test_special_tokens_that_a_row_has_are_not_doubled(run, record, expected):
    printed = run("preview", [record])
    assert printed.endswith(f"\n{expected}\n") and "not doubled" in printed


def test_a_column_is_not_named_twice(run):
    columns = "data.columns.instruction=q", "data.columns.input=Q"
    assert "both name q" in run("prepare", [{"q": "Q", "output": "a"}], *columns, code=2)


@pytest.mark.parametrize("title", ["Our questions", "Our questions,", "Our questions\nOf May"])
def test_a_title_above_the_header_is_named_as_a_likely_cause(run, title):
    said = run("prepare", f"{title}\nprompt,completion\nName a lake,Bled\n", name="a.csv", code=2)
    assert "Line 1 was taken for the header. If it is a title, remove it." in said


def test_a_stray_quote_is_named_and_a_quoted_paragraph_is_not(run):
    table = 'prompt\tcompletion\nQuote him\t"We go\nName a lake\tBled\nHow long\tAbout 12"\n'
    assert 'line 2: a cell begins with a quote (")' in run("prepare", table, name="a.tsv", code=2)
    assert 'With a quote (") that joins lines' in run("prepare", table.replace("\t", ","), name="a.csv")
    assert "quote" not in run("prepare", 'prompt,completion\nQ,"We go\nat dawn, or later"\n', name="b.csv").replace(
        "test_a_stray_quote", ""
    )


def test_cells_of_arrows_json_type_and_of_pandas_read_as_they_were_written(tmp_path):
    written = [
        {"output": 'Lake "Bled"\né', "messages": [user("Q"), bot([{"text": "a"}])]},
        {"output": 42, "messages": []},
    ]
    features = datasets.Features({"output": datasets.Json(), "messages": datasets.List(datasets.Json())})
    table = datasets.Dataset.from_list(written, features)
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    for path in (tmp_path / "a.parquet", *tmp_path.glob("saved/*.arrow")):
        assert [row for _, row in readers.records(Span(str(path), 0))] == written

    pd.DataFrame([{"messages": [user('He\'s "in"'), bot("a\nb")]}]).to_parquet(tmp_path / "b.parquet")
    pd.read_parquet(tmp_path / "b.parquet").to_csv(tmp_path / "b.csv")
    ((_, record),) = readers.records(Span(str(tmp_path / "b.csv"), 0))
    assert shown(rows.parse(record, {})[0]) == 'He\'s "in"|{a\nb}'


def test_a_preview_fits_a_terminal_that_is_not_utf8(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "é中", "completion": "a"}))
    printed = keepstep(
        "data", "preview", f"data.path={tmp_path}/a.jsonl", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert "\\xe9\\u4e2d[[a<|endoftext|>]]" in printed


def test_a_hugging_face_set_is_prepared_with_no_torch(tokenizer, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.jsonl").write_text('{"input": "Q", "output": "a"}')
    env = os.environ | {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    printed = keepstep("data", "prepare", f"data.path=hf:{tmp_path}/set", f"data.tokenizer={tokenizer}", env=env)
    assert "of them trained" in printed and " transformers.utils" in printed and " torch._C" not in printed
