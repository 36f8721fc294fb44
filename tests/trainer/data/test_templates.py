"""Each chat template that TRL ships: our ids are those of `apply_chat_template`, or a note says how they differ."""

import re
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from keepstep.errors import UserError
from keepstep.trainer.data import encoder, examples, rows, tokenizer
from keepstep.trainer.data.sources import Span
from tests.models import save_tokenizer
from tests.trainer.data.test_rows import CALL, TIDE, bot, user

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
SYSTEM = {"role": "system", "content": "Be brief."}
REASONED = "<think>\nSix and six.\n</think>\n\nTwelve."
TALKS = {
    "one turn": {"messages": [user("Name a lake"), bot("Lake Bled")]},
    "two turns": {"messages": [SYSTEM, user("Name a lake"), bot("Lake Bled"), user("And a hill?"), bot("Box Hill")]},
    "reasoning": {"messages": [user("A dozen?"), bot(REASONED)]},
    "reasoning apart": {"messages": [user("A dozen?"), bot("Twelve.", reasoning_content="Six and six, surely.")]},
    "a tool": {
        "messages": [
            user("Tide?"),
            bot("Let me look.", tool_calls=[CALL]),
            {"role": "tool", "content": "4 metres"},
            bot("High."),
        ],
        "tools": [TIDE],
    },
}
HOW_THEY_DIFFER = {"tools as text", "reasoning kept", "split", "as prompted", "end added", "tail cut"}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """It has the special tokens of all the templates."""
    special = re.findall(r"<[|｜][^<>\s{}']+>|<\w+\|>|<\w+_of_\w+>", "".join(TEMPLATES.values()))  # noqa: RUF001
    return tokenizer.Pretrained(str(save_tokenizer(tmp_path_factory.mktemp("tokenizer"))), None, sorted(set(special)))


def encode(coder, template, record):
    """The samples, and the notes on them."""
    coder._template, tally = template, encoder.Tally()
    found = encoder.Found(Span("f.csv", 0), 1, rows.parse(record, {})[0])
    return encoder.Encoder(coder, 10**5).samples([found], tally), set(tally.firsts)


def decode(coder, samples, trained=False):
    kept = (ids[ids >= examples.TRAINED] if trained else ids for ids in samples)
    return "".join(coder.for_chat().decode((ids & examples.IDS).tolist()) for ids in kept)


def applied(coder, record):
    talk = rows.parse(record, {})[0]
    with mock.patch("transformers.utils.chat_template_utils.datetime", mock.Mock(now=lambda: datetime(2024, 7, 26))):
        return coder.for_chat().apply_chat_template(talk.messages, talk.tools or None, tokenize=False)


def problems_with(coder, template, record):
    try:
        samples, said = encode(coder, template, record)
    except UserError as error:
        try:
            is_fair = not all(
                m["content"] in applied(coder, record) for m in record["messages"] if m["role"] != "assistant"
            )
        except Exception:  # it refuses transformers too
            is_fair = True
        return [] if is_fair else [f"refused: {error}"]
    found, text, trained = [], decode(coder, samples), decode(coder, samples, trained=True)
    if not said & HOW_THEY_DIFFER:
        (ours,) = samples
        theirs = coder.for_chat().encode(applied(coder, record), add_special_tokens=False)
        if (ours & examples.IDS).tolist() != theirs[: len(ours)] or coder.for_chat().decode(
            theirs[len(ours) :]
        ).strip():
            found.append(f"other ids: {text!r}")
    is_named = any(note.startswith("ignored") for note in said)
    for message in record["messages"]:
        is_reply = message["role"] == "assistant"
        for piece in filter(None, map(str.strip, re.split("</?think>", message["content"]))):
            if piece not in (trained if is_reply else text) and not is_named:
                found.append(f"{piece!r} is dropped in silence: {trained!r}")
            if not is_reply and piece in trained:
                found.append(f"{piece!r} is trained")
        if message.get("reasoning_content", "") not in trained and not is_named:
            found.append("the reasoning is dropped in silence")
    return found


@pytest.mark.parametrize("share", range(3))
def test_each_template_gives_the_ids_of_transformers_or_a_note_on_how_they_differ(coder, share):
    assert len(TEMPLATES) > 100
    found = {
        (name, talk): problems_with(coder, template, record)
        for name, template in list(TEMPLATES.items())[share::3]
        for talk, record in TALKS.items()
    }
    assert {case: problems for case, problems in found.items() if problems} == {}


@pytest.mark.parametrize("talk", ["reasoning", "reasoning apart"])
def test_deepseek_r1_trains_the_reasoning_as_it_is_prompted_for(coder, talk):
    samples, said = encode(coder, TEMPLATES["deepseek_r1_distill"], TALKS[talk])
    assert re.fullmatch(r"Six and six[a-z, ]*\.\n</think>\n\nTwelve\.<.*>", decode(coder, samples, trained=True))
    assert decode(coder, samples).count("<think>") == 1 and said == {"reasoning kept"}


def test_llama_has_a_constant_date_and_the_text_beside_its_call_is_named(coder):
    assert "26 Jul 2024" in decode(coder, encode(coder, TEMPLATES["llama3_2"], TALKS["one turn"])[0])
    said = encode(coder, TEMPLATES["llama3_1"], TALKS["a tool"])[1]
    assert "ignored: the text beside a tool call, which the chat template leaves out" in said
