"""Which tokens of a fine-tuning row are trained, and how rows are packed."""

import itertools
import json
import random

import numpy as np
import pytest

from keepstep.errors import UserError
from keepstep.launch import cli
from keepstep.trainer.data import encoder, examples, rows, tokenizer
from keepstep.trainer.data.sources import Span
from tests.models import CHATML, save_tokenizer

TURNS = [("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), ("assistant", "So long")]
TALK = {"messages": [{"role": role, "content": text} for role, text in TURNS]}
ASKED = "<|start|>user\nHi<|end|>\n<|start|>assistant\n"
CALL = {"name": "add", "arguments": {"a": 1}}
LOOP = "{{ bos_token }}{% for m in messages %}TURN{% endfor %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def marked(folder, record, template=CHATML, seq_len=400, columns=None):
    """Each sample, with its trained tokens in braces."""
    loaded = tokenizer.Pretrained(str(folder), template)
    found = encoder.Found(Span("f.csv", 0), 1, rows.parse(record, columns or {})[0])
    shown = []
    for ids in encoder.Encoder(loaded, seq_len).samples([found], encoder.Tally()):
        runs = itertools.groupby(ids.tolist(), lambda flagged: flagged >= examples.TRAINED)
        texts = ((on, loaded.for_chat().decode([i & examples.IDS for i in run])) for on, run in runs)
        shown.append("".join(f"{{{text}}}" if on else text for on, text in texts))
    return shown


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, [ASKED + "{Hello<|end|>}\n<|start|>user\nBye<|end|>\n<|start|>assistant\n{So long<|end|>}"]),
        (
            LOOP.replace(
                "TURN",
                "{% if m.role == 'user' %}[{{ m.content }}]{% else %}"
                "{% generation %} {{ m.content }} </s>{% endgeneration %}{% endif %}",
            ),
            ["<s>[Hi]{ Hello </s>}[Bye]{ So long </s>}"],
        ),
        (  # it writes the last turn in another way, as Qwen 3 does
            LOOP.replace("TURN", "{{ '!' if loop.last and m.role != 'user' }}{{ m.content }}<|end|>"),
            ["<s>Hi<|end|>{!Hello<|end|>}", "<s>Hi<|end|>Hello<|end|>Bye<|end|>{!So long<|end|>}"],
        ),
        (LOOP.replace("TURN", "{{ m.content }};"), ["<s>Hi;{Hello;</s>}", "<s>Hi;Hello;Bye;{So long;</s>}"]),
        (
            tokenizer.plain_template(bos=True),
            ["<s>User:\nHi\n\nAssistant:\n{Hello</s>}\n\nUser:\nBye\n\nAssistant:\n{So long</s>}"],
        ),
    ],
    ids=["chatml", "markers", "rewrites", "no end token", "plain"],
)
def test_replies_and_their_ends_are_trained_and_nothing_else(folder, template, expected):
    assert marked(folder, TALK, template) == expected


@pytest.mark.parametrize(
    "record",
    [
        {"Conversations": [{"From": "Human", "value": "Hi"}, {"from": "GPT", "Value": "Hello"}]},
        {"instruction": "Hi", "input": "", "output": "Hello", "text": "made from the others"},
        {"prompt": TALK["messages"][:1], "completion": TALK["messages"][1:2]},
        {"prompt": json.dumps(TALK["messages"][:1]), "completion": json.dumps(TALK["messages"][1:2])},
        {"messages": json.dumps(TALK["messages"][:3])},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, TALK["messages"][1]]},
    ],
)
def test_each_form_of_a_conversation_gives_the_same_sample(folder, record):
    assert marked(folder, record) == [ASKED + "{Hello<|end|>}"]


def test_other_columns_can_be_named_and_a_completion_takes_no_template(folder):
    columns = {"prompt": "q", "completion": "A"}
    assert marked(folder, {"q": "<s>2+2=", "a": "4", "text": "x"}, columns=columns) == ["<s>2+2={4</s>}"]


def test_tool_calls_are_trained_and_their_results_are_not(folder):
    turns = [("human", "Hi"), ("function_call", json.dumps(CALL)), ("observation", "1"), ("gpt", "One")]
    record = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": '[{"name": "add"}]'}
    (text,) = marked(folder, record)
    assert '"name": "add"}}\n</tools>' in text and "<tool_response>\n1\n" in text
    assert f"{{<tool_call>\n{json.dumps(CALL)}\n</tool_call><|end|>}}" in text and text.endswith("{One<|end|>}")
    own = "{{ tools[0].function.name if tools }}:" + LOOP.replace(
        "TURN", "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}<|end|>"
    )
    assert marked(folder, record, own) == ["add:<s>Hi<|end|>{add<|end|>}1<|end|>{One<|end|>}"]


def test_a_template_that_drops_a_message_is_refused(folder):
    template = LOOP.replace("TURN", "{{ m.content if m.role != 'system' }}<|end|>")
    with pytest.raises(UserError, match=r"f\.csv, line 1: the chat template leaves out a system message"):
        marked(folder, TALK | {"system": "Be brief."}, template)


def test_packing_keeps_each_sample_whole_and_no_target_crosses():
    chance = random.Random(0)
    lengths = [chance.randint(2, 40) for _ in range(300)] + [64]
    samples = [
        np.array([n | examples.STARTS] + [n | examples.TRAINED] * (size - 1), np.uint32)
        for n, size in enumerate(lengths, 1)
    ]
    packed, seen = examples.pack(samples, 64).reshape(-1, 65), {}
    for row in packed:
        inputs, targets, positions = examples.unpack(row, -100)
        assert ((targets == inputs) | (targets == -100)).all() and row[0] == (targets != -100).sum()
        for number in set(inputs) - {0}:
            seen[number] = positions[inputs == number].tolist()
    assert (
        seen == {n: list(range(size)) for n, size in enumerate(lengths, 1)} and len(packed) < 1.03 * sum(lengths) / 64
    )


def test_rows_that_are_cut_or_left_out_are_counted_and_none_left_is_an_error(folder, tmp_path, capfd):
    pairs = [("a", "b"), ("a", "b " * 50), ("a " * 50, "b"), ("a " * 50, "b"), ("a", " ")]
    (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"prompt": p, "completion": c}) for p, c in pairs))
    args = f"data.path={path}", f"data.tokenizer={folder}", "data.seq_len=16"
    assert cli.dispatch(["data", "prepare", *args]) == 0
    said = capfd.readouterr().err
    assert f"Cut short at data.seq_len: 1 of 5 rows. The first: {path}, line 2" in said
    assert "fills data.seq_len: 2 of 5" in said and "no reply to train: 1 of 5" in said
    assert cli.dispatch(["data", "preview", *args, "--samples", "1"]) == 0
    assert "<s>a⟦b</s>⟧" in capfd.readouterr().out
    assert cli.dispatch(["run", *args, "data.seq_len=2", f"run.dir={tmp_path / 'run'}"]) == 2
    assert "has no row with a token to train" in capfd.readouterr().err


def test_a_template_that_moves_the_system_text_and_insists_on_call_ids(folder):
    template = LOOP.replace(
        "TURN",
        "{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]{% elif m.role != 'system' %}"
        "{% for c in m.tool_calls %}{{ c.function.name if c.id | length == 9 else raise_exception('id') }}{% endfor %}"
        "{{ m.content }}</s>{% endif %}",
    )
    assert marked(folder, TALK | {"system": "S:"}, template) == [
        "<s>[S:Hi]{Hello</s>}",
        "<s>[Hi]Hello</s>[S:Bye]{So long</s>}",
    ]
    turns = [{"from": "human", "value": "Hi"}, {"from": "function_call", "value": json.dumps(CALL)}]
    record = {"conversations": turns, "system": "S:", "tools": [{"name": "add"}]}
    assert marked(folder, record, "{{ tools[0].function.name if tools }}" + template)[0].endswith("]{add</s>}")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "a", "completion": "b", "system": "c"}, 'no place for "system"'),
        ({"messages": [TALK["messages"][1] | {"weight": "0"}]}, "the weight '0'"),
    ],
)
def test_what_would_be_lost_is_refused(record, cause):
    with pytest.raises(ValueError, match=cause):
        rows.parse(record, {})
