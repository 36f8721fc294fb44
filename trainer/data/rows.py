"""Recognises a record as text, a conversation, or a prompt and completion. A malformed one raises ValueError."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from keepstep.trainer.data import cells, messages
from keepstep.trainer.data.columns import Columns
from keepstep.trainer.data.messages import Message as Message
from keepstep.trainer.data.notes import ignored
from keepstep.trainer.data.readers import Block, Doubtful

_FORMS = (
    *(("messages",), ("instruction", "output"), ("prompt", "completion"), ("text",)),
    *(("input", "output"), ("question", "answer"), ("prompt", "output")),
)
_NAMEABLE_FORMS = _FORMS[:4]
_FIRST_ROLE = re.compile(
    rf"""\s*\[\s*\{{(.*?,)??\s*["'](role|from)["']\s*:\s*["'](?P<role>{"|".join(messages.ROLES)})["']""",
    re.DOTALL | re.IGNORECASE,
)
_REPLY_MARK = "\n\nAssistant:"  # precedes each reply in Anthropic's HH-RLHF


class Talk(NamedTuple):
    messages: list[Message]  # an assistant message has `weight` 0 if it is not to be trained
    tools: list[Any]


class Completion(NamedTuple):
    prompt: str
    completion: str


Row = Block | Talk | Completion


def size(row: Row) -> int:
    """The row's approximate length in characters."""
    if isinstance(row, Talk):
        return sum(len(message["content"]) + 32 for message in row.messages)
    return len(row.text if isinstance(row, Block) else row.prompt + row.completion) + 16


def parse(record: Any, columns: Mapping[str, str]) -> tuple[Row, set[str]]:
    """Returns the row, and notes (see `notes`) on the parts of the record that were left out or changed."""
    if isinstance(record, Block):
        return record, set()
    if not isinstance(record, dict):
        raise ValueError('the row is not an object, like {"text": "..."}.')
    if len(record) == 1 and not columns and isinstance(record.get("text"), str) and not isinstance(record, Doubtful):
        return Block(cells.text(record["text"], "text")), set()  # a fast path for most pretraining data
    reader = _Reader(Columns(record, columns))
    try:
        row = reader.read()
    except _NoKnownForm as error:
        raise ValueError(f"{error}{getattr(record, 'about_header', '')}") from None
    reader.notes.update(ignored("the column", key) for key in reader.row.unused())
    if isinstance(record, Doubtful):
        reader.notes.add("stray quote")
    return row, reader.notes


class _NoKnownForm(ValueError):
    pass


class _Reader:
    def __init__(self, row: Columns) -> None:
        self.row, self.notes = row, set[str]()
        self._named = {name for name, column in row.named.items() if column}
        self._tools: list[Any] = []  # tool definitions found inside the prompt column

    def read(self) -> Row:
        names_a_reply = self._named & {"text", "output", "completion"}
        if not names_a_reply and (pair := self._pair()):
            self.notes.add("preference")
            return self._preferred(*pair)
        found = self._of_form(form := self._form())
        if not isinstance(found, Block) and self._is_labelled_false(form):
            self.notes.add("labelled false")
            return Talk([], [])
        return found

    def _is_labelled_false(self, form: tuple[str, ...]) -> bool:
        """Whether KTO data labels this reply as undesirable.

        In a row with an `output` or an `answer`, a numeric `label` is more likely a class, so it counts only if
        data.columns names it.
        """
        for name in ("kto_tag", "label"):
            value = self.row.peek(name)
            is_class = name == "label" and form[1:] in (("output",), ("answer",)) and str(value)[:1].isdigit()
            if (label := cells.boolean(value)) is not None and (not is_class or name in self._named):
                self.row.take(name)
                return not label
        return False

    def _form(self) -> tuple[str, ...]:
        """The row's form, from `_FORMS`. If several fit, the one that data.columns names, or else the first."""
        row = self.row
        named = [form for form in _NAMEABLE_FORMS if self._named & set(form)]
        looser = [form for form in _FORMS[4:] if self._named & set(form)]
        if fitting := [form for form in (named + looser if named else _FORMS) if all(map(row.has, form))]:
            return next((form for form in fitting if row.peek(form[0]) is not None), fitting[0])
        wanted = ", ".join(" and ".join(row.named.get(name, name) for name in form) for form in named or _FORMS)
        raise _NoKnownForm(
            f"the row has none of: {wanted} (its keys: {', '.join(row.record)[:200] or 'none'}). Name its columns, as "
            "in data.columns.text=NAME, or data.columns.instruction=NAME data.columns.output=NAME."
        )

    def _of_form(self, form: tuple[str, ...]) -> Row:
        row = self.row
        if form == ("text",):
            return Block(cells.text(row.take("text"), "text"))
        if form == ("messages",):
            turns = self._messages(row.take("messages"), "messages")
            for name in ("completion", "output"):  # some data sets keep the last reply in its own column
                if _is_reply(row.peek(name)) and turns and turns[-1]["role"] != "assistant":
                    turns += self._replies(row.take(name), name)
            return self._talk(turns)
        reply = row.take(form[1])
        if form[1] == "output" and isinstance(reply, list) and list(map(type, reply)) == [str, str]:
            self.notes.add("preference")  # LLaMA-Factory's old format: [chosen, rejected]
            reply = reply[0]
        return self._answered(form[0], reply, form[1])

    def _answered(self, question: str, reply: Any, name: str) -> Row:
        """The row with the prompt in the column `question`, and this reply."""
        row = self.row
        # A completion string that holds a whole conversation is literal text for the model to write, not a chat.
        is_chat = _holds_a_chat(reply) and (name != "completion" or not isinstance(reply, str) or _speaks_first(reply))
        is_plain = question == "prompt" and not _holds_a_chat(row.peek("prompt")) and not is_chat
        lost = next((column for column in ("system", "input") if row.is_set(column)), None)
        if is_plain and name == "completion" and lost and not self._named & {"prompt", "completion"}:
            raise ValueError(
                f'a plain prompt has no place for "{lost}". To keep it, set data.columns.instruction=prompt '
                "data.columns.output=completion. To leave it out, data.columns.prompt=prompt."
            )
        if is_plain and (name == "completion" or not lost):
            return Completion(self._text(row.take("prompt"), "prompt"), self._text(reply, name))
        return self._talk(self._context(question) + self._replies(reply, name))

    def _context(self, name: str) -> list[Message]:
        """The messages before the reply. Replies inside a prompt are not trained; those in Alpaca's `history` are."""
        row, prompt = self.row, self.row.take(name)
        if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI's preference format
            self.notes.update(ignored("the key", f"{name}.{key}") for key in prompt.keys() - {"messages", "tools"})
            self._tools, prompt = messages.tools(prompt.get("tools")), prompt["messages"]
        if name == "messages" or _holds_a_chat(prompt, as_text=name == "prompt"):
            return [message | {"weight": 0} for message in self._messages(prompt, name)]
        pairs = cells.structure(row.take("history"), "history") if row.is_set("history") else []
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise ValueError('"history" must hold pairs of a question and an answer.')
        parts = [self._text(prompt, name)]
        if name != "input":
            parts.append(self._text(row.take("input"), "input"))
        texts = [self._text(text, "history") for pair in pairs for text in pair] + ["\n\n".join(filter(None, parts))]
        return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]

    def _replies(self, value: Any, name: str) -> list[Message]:
        if _holds_a_chat(value, as_text=name in ("completion", "chosen")):
            return self._messages([value] if isinstance(value, dict) else value, name)
        return [{"role": "assistant", "content": self._text(value, name)}]

    def _pair(self) -> tuple[Any, Any] | None:
        """The chosen and the rejected reply, if the row has them."""
        row = self.row
        is_only_reply = row.has("rejected") and not any(map(row.has, ("text", "messages", "completion", "output")))
        if _is_reply(row.peek("chosen")) and (
            _is_reply(row.peek("rejected")) or is_only_reply or "chosen" in self._named
        ):
            return row.take("chosen"), row.take("rejected")
        if _is_reply(row.peek("rejected")) and row.is_set(
            "messages"
        ):  # ms-swift's format, where the messages end with the chosen reply
            return row.take("messages"), row.take("rejected")
        if row.has("response_0") and row.has("response_1") and row.is_set("better_response_id"):  # PKU-SafeRLHF
            pair = row.take("response_0"), row.take("response_1")
            return (pair[1], pair[0]) if cells.boolean(row.take("better_response_id")) else pair
        return None

    def _preferred(self, chosen: Any, rejected: Any) -> Row:
        row = self.row
        if _holds_a_chat(chosen) and (turns := self._replies(chosen, "chosen"))[0]["role"] != "assistant":
            # `chosen` includes its prompt. The turns that it shares with `rejected` are context, and not trained.
            is_whole = _holds_a_chat(rejected) and not isinstance(rejected, dict)
            others = messages.parse(rejected, "rejected", set()) if is_whole else []
            differing = (number for number, other in enumerate(others[: len(turns)]) if other != turns[number])
            shared = next(differing, len(turns) - 1) if others and others[0] == turns[0] else 0
            return self._talk([*(message | {"weight": 0} for message in turns[:shared]), *turns[shared:]])
        if row.is_set("messages"):
            context = self._context("messages")
            # Drop a final reply that is not known to be the chosen one.
            while context and context[-1]["role"] == "assistant":
                context.pop()
                self.notes.add(ignored("the last reply in the column", "messages"))
            return self._talk(context + self._replies(chosen, "chosen"))
        for name in ("prompt", "instruction", "question", "input"):
            if row.is_set(name):
                texts = prompt, *replies = row.peek(name), chosen, rejected
                if all(isinstance(text, str) for text in texts) and all(each.startswith(prompt) for each in replies):
                    chosen = chosen.removeprefix(prompt)
                return self._answered(name, chosen, "chosen")
        whole, other = self._text(chosen, "chosen"), self._text(rejected, "rejected")
        same = os.path.commonprefix([whole, other])  # noqa: RUF071 (these are no paths)
        end = same.rfind(_REPLY_MARK) + len(_REPLY_MARK) if _REPLY_MARK in same else max(0, same.rfind(" "))
        return Completion(whole[:end], whole[end:])

    def _talk(self, turns: list[Message]) -> Talk:
        row, has_system = self.row, bool(turns) and turns[0]["role"] == "system"
        name = "system" if row.has("system") or has_system or "system" in row.named else "system_prompt"
        if not isinstance(row.peek(name), bool) and (system := self._text(row.take(name), name)):
            if not has_system:
                turns.insert(0, {"role": "system", "content": system})
            elif turns[0]["content"] != system:
                raise ValueError('the row has a "system" column, and another system message.')
        messages.link_calls(turns)
        return Talk(turns, self._tools or messages.tools(row.take("tools")) or self._other_tools())

    def _other_tools(self) -> list[Any]:
        for name in () if "tools" in self.row.named else ("functions", "available_tools"):
            with suppress(ValueError):  # the column holds no tools, and is reported as ignored
                if tools := messages.tools(self.row.peek(name)):
                    self.row.take(name)
                    return tools
        return []

    def _messages(self, value: Any, name: str) -> list[Message]:
        return messages.parse(value, name, self.notes)

    def _text(self, value: Any, name: str) -> str:
        if value is None or (not isinstance(value, str) and cells.is_empty(value)):
            return ""
        if isinstance(value, list | dict):
            self.notes.add("as JSON")
            value = json.dumps(value, ensure_ascii=False, default=str)
        return cells.text(value, name)


def _holds_a_chat(value: Any, as_text: bool = True) -> bool:
    """Whether a cell has a message, or a list of them. With `as_text`, that may be written as a string."""
    if isinstance(value, dict):
        return messages.speaker_of(value) is not None
    if isinstance(value, list):
        return bool(value) and _holds_a_chat(value[0] if isinstance(value[0], dict) else f"[{value[0]}]")
    return as_text and isinstance(value, str) and value.rstrip().endswith("]") and bool(_FIRST_ROLE.match(value))


def _speaks_first(text: str) -> bool:
    """Whether the messages in this text begin with a reply."""
    match = _FIRST_ROLE.match(text)
    return bool(match and messages.ROLES[match["role"].lower()] == "assistant")


def _is_reply(value: Any) -> bool:
    """Whether a cell could be a reply. A boolean, a number or an empty cell cannot."""
    return (
        isinstance(value, str | list | dict)
        and not cells.is_empty(value)
        and str(value).lower() not in ("true", "false")
    )
