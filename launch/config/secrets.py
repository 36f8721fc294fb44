"""Finds the secrets in a config, and hides them. docs/concepts/secrets.md has the rules.

Each `in_*` function returns its argument with the secrets replaced by `HIDDEN`.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

HIDDEN = "<hidden>"

_KEY_OF = "api|access|secret|private|license|account|wandb|hf|hub|ssh|signing"
_ENDING = f"token|secret|passw(?:or)?d|passphrase|credentials?|auth|webhook(?:.url)?|(?:{_KEY_OF}).?key"
_NAME = re.compile(rf"(?i:(?:^|[\W_])(?:{_ENDING}))$|_(?:KEY|PASS|PAT|DSN)$|[a-z](?:Token|Secret|Password|Key)$")
_OF_AN_ACCOUNT = f"auth|bearer|client|session|security|huggingface|github|gitlab|gh|{_KEY_OF}"
_OTHER_TOKEN = re.compile(rf"(?i)^(?!-*token$)(?!.*(?:{_OF_AN_ACCOUNT}).?token$).*token$")  # such as page_token
_OF_A_VOCABULARY = re.compile(r"(?i)(?:^|[\W_])(?:eo[sdt]|bos|pad|unk|mask|sep|cls|stop|image|per).token$|topologyKey")
_KNOWN_TOKEN = re.compile(r"\b(?:hf_|ghp_|github_pat_)[A-Za-z0-9]{20,}\w*|\b(?:sk-|glpat-|xox[a-z]-|eyJ)[\w.-]{20,}")
_WEB_URL = re.compile(r"""(https?://)([^/\s?@]*@)?([^\s?'"]*)(\?[^\s'"]+)?""")
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)")
_VALUE = r"""'[^']*'|"[^"]*"|[^\s,;'"]+"""
_ASSIGNMENT = re.compile(rf"(?<![\w.-])(?=(--[\w.-]+ +|[\w.-]+=)({_VALUE}))")
_SETTING_IN_FILE = re.compile(r"""(?<![\w.-])([\w.-]+)["']? *[:=] *["']?([^\s"'$][^\s"',]{5,})""")
_RANDOM = re.compile(r"(?=.*\d).{16,}")
_CREDENTIAL_IN_URL = re.compile(r"(?i)https?://[^/\s?@]+@|[?&][\w-]*(?:signature|sig|token|key)=")
_HOOKS = ("recovery.on_event", "checkpoint.on_commit")
_FREE_FORM = ("launcher", "model.custom", "loss.custom", "optim.custom")


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name)) and not _OF_A_VOCABULARY.search(name)


def is_credential_name(name: str) -> bool:
    """Like `is_secret_name`, but rejects ambiguous names such as page_token.

    Use it where a false match would change a result, and not only hide a value.
    """
    return is_secret_name(name) and not _OTHER_TOKEN.match(name)


def is_secret(name: str, value: str) -> bool:
    """Whether the environment variable with this name and value holds a secret."""
    return _of_setting(name, value) != value


def is_key_file(text: str) -> bool:
    if "PRIVATE KEY-----" in text:
        return True
    if any(pattern.search(text) for pattern in (_KNOWN_TOKEN, _PASSWORD_IN_URL, _CREDENTIAL_IN_URL)):
        return True
    settings = _SETTING_IN_FILE.findall(text)
    return any(is_credential_name(name) or (is_secret_name(name) and _RANDOM.match(value)) for name, value in settings)


def in_urls(text: str) -> str:
    """Hides the user and the query of each web address, and the password of any other URL."""

    def hide(url: re.Match[str]) -> str:
        scheme, user, place, query = url.groups()
        return "".join([scheme, f"{HIDDEN}@" if user else "", place, f"?{HIDDEN}" if query else ""])

    return _PASSWORD_IN_URL.sub(HIDDEN, _WEB_URL.sub(hide, text))


def in_text(text: str) -> str:
    """Hides the secrets in an argument or a line of shell code.

    A value that only refers to a variable or a command, such as $TOKEN, is kept.
    """
    for found in reversed(list(_ASSIGNMENT.finditer(text))):
        if is_secret_name(found[1].rstrip("= ")) and not found[2].lstrip('"').startswith(("$", "-")):
            text = text[: found.start(2)] + HIDDEN + text[found.end(2) :]
    return in_known_forms(text)


def in_known_forms(text: str) -> str:
    """Hides the secrets that are recognizable by their form alone: parts of URLs, and tokens of well-known services."""
    return _KNOWN_TOKEN.sub(HIDDEN, in_urls(text))


def in_command(words: Sequence[str]) -> list[str]:
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if before.startswith("-") and "=" not in before and is_secret_name(before) and not word.startswith("--"):
            hidden.append(HIDDEN)
        elif equals and " " not in name and is_secret_name(name):
            hidden.append(f"{name}={_of_setting(name, value)}")
        else:
            hidden.append(in_text(word))
    return hidden


def in_config(value: Any, key: str = "") -> Any:
    """Hides the secrets in a config that is given as a dict, or in the part of one that is at the dotted `key`."""
    if key in _HOOKS:
        return [*value[:1], *[HIDDEN] * len(value[1:])]
    if key in ("resolved.script", "script.resume_args"):
        return in_command(value)
    if key == "resolved.signed_urls":
        return dict.fromkeys(value, HIDDEN)
    if isinstance(value, dict):
        if isinstance(value.get("name"), str) and isinstance(value.get("value"), str):  # a variable of a pod
            return value | {"value": _of_setting(value["name"], value["value"])}
        return {name: in_config(part, f"{key}.{name}".lstrip(".")) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [in_config(item, key) for item in value]
    if isinstance(value, str) and key.startswith(_FREE_FORM):
        return _of_setting(key.rpartition(".")[2], value)
    return value


def lacking(value: Any, key: str = "") -> Iterator[str]:
    """The dotted keys of a config whose value is hidden."""
    if isinstance(value, dict):
        for name, part in value.items():
            yield from lacking(part, f"{key}.{name}".lstrip("."))
    elif HIDDEN in str(value):
        yield key


def _of_setting(name: str, value: str) -> str:
    is_switch = value.lower() in ("", "0", "1", "true", "false")
    return HIDDEN if is_secret_name(name) and not is_switch else in_text(value)
