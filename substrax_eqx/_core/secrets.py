"""What counts as a secret, and how to show a value without one.

A secret is the value of a field declared `repr=False`, text under a name like a credential's, or
the credentials in a URL. Whatever shows or stores a user's value passes it through this module.
"""

import dataclasses
import enum
import functools
import hashlib
import hmac
import numbers
import os
import re
from collections import deque
from collections.abc import Mapping, Set
from typing import Any

HIDDEN = "<hidden>"

# Names are matched as lower-case words joined by `_`, so `apiKey` is `api_key`.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ISSUERS = (
    "access|account|admin|anthropic|api|app|auth|aws|azure|client|comet|consumer|deploy|encryption"
    "|gcp|gemini|github|gitlab|google|hf|hmac|hub|huggingface|kaggle|licen[cs]e|master|mlflow"
    "|neptune|openai|private|service|session|signing|slack|ssh|storage|subscription|wandb"
)
_CREDENTIAL = re.compile(
    rf"""
    (password|passwd|passphrase|secret|credential|authorization|webhook|apikey)s?(_|$)
    | (^|_)(auth|bearer|cookies?|creds|jwt|pwd)$
    | (^|_)(db|{_ISSUERS})_(pass|pw|pat)$
    | (^|_)({_ISSUERS})_?(key|token)s?(_|$)
    | token(_value|_str|_string)?$
    """,
    re.VERBOSE,
)
_HARMLESS = re.compile(
    r"""
    # A token of a vocabulary, or one that marks a place in a listing.
    (^|_)(audio|begin|blank|bos|boi|class|cls|continuation|delimiter|end|eod|eoi|eol|eos|eot|fill
         |first|image|img|instance|last|mask|newline|next|oov|pad|padding|page|placeholder|prefix
         |prompt|query|resume|sentinel|sep|separator|sos|space|special|start|stop|suffix|think
         |unk|unknown|video|vision|word|per|by|to|of_text|of_turn|of_sequence)_?token$
    # Where a credential is kept, or what kind it is.
    | _(dir|env|file|method|name|path|type|var)$
    """,
    re.VERBOSE,
)
_QUERY_CREDENTIAL = re.compile(r"(^|_)(code|key|pass|pw|sig|signature)$")

# One slash is enough, since a `Path` collapses the two. A password may hold `/` and `@` unescaped,
# so it reaches to the last `@`; but `host:8080/` is a port. The bounds keep the search linear.
_USER_PART = re.compile(
    r"""
    (?P<start>\w://|\w\w:/)
    (?: [^\s/:]{0,4096} : (?!\d{1,5}/) \S{0,4096} | (?!git@) [^\s/:?\#]{1,4096} )
    @
    """,
    re.VERBOSE,
)
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]++)(=|\\?['"]: ?(?=\\?['"]))""")
_ASSIGNED = re.compile(
    r"""b?'(\\.|[^'\\])*'|b?"(\\.|[^"\\])*"|\\".*?\\"|(?!(None|True|False)\b)[^\s&;'"]+"""
)
_BEARER = re.compile(r"\bBearer [\w.~+/=-]{8,}")

_FINGERPRINT = " #scrypt:"
_PROCESS_KEY = os.urandom(32)


class Redaction:
    """Prints in place of a value that holds a secret.

    It is no dataclass, since Equinox would print one field by field.
    """

    def __init__(self, text: str = HIDDEN) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


def is_wholly_hidden(clean: Any) -> bool:
    """Whether `redacted` left nothing of a value."""
    return isinstance(clean, Redaction) and clean.text == HIDDEN


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()


def names_a_credential(name: object) -> bool:
    """True of `hf_token` and `apiKey`, but not of `tokenizer`, `pad_token` or `sort_key`."""
    if not isinstance(name, str):
        return False
    words = _words(name)
    return bool(_CREDENTIAL.search(words)) and not _HARMLESS.search(words)


def scrubbed(text: str) -> str:
    """Any text, less the user part of each URL and each value given as in `?token=...`."""
    text = _USER_PART.sub(rf"\g<start>{HIDDEN}@", text)
    text = _BEARER.sub(f"Bearer {HIDDEN}", text)
    pieces = []
    position = 0
    for assignment in _ASSIGNMENT.finditer(text):
        if assignment.start() < position or not _assigns_a_credential(assignment):
            continue
        if value := _ASSIGNED.match(text, assignment.end()):
            pieces += [text[position : value.start()], HIDDEN]
            position = value.end()
    return "".join([*pieces, text[position:]])


def _assigns_a_credential(assignment: re.Match[str]) -> bool:
    name = assignment["name"]
    is_in_query = assignment.string.endswith(("?", "&"), 0, assignment.start())
    return names_a_credential(name) or bool(is_in_query and _QUERY_CREDENTIAL.search(_words(name)))


def is_declared_hidden(owner: Any, name: str) -> bool:
    """Whether the dataclass `owner` has a field `name` with `repr=False`."""
    return any(field.name == name and not field.repr for field in dataclasses.fields(owner))


def redacted(value: Any, name: object = None, owner: Any = None) -> Any:
    """`value` itself if it holds no secret, else a stand-in that prints like it but for those.

    Args:
        value: Anything. Dataclasses, Modules and containers are searched to any depth.
        name: The field or key that holds the value, if one does.
        owner: The dataclass, or its instance, that has this field.
    """
    if owner is not None and is_declared_hidden(owner, str(name)):
        return Redaction()
    return _redacted(value, names_a_credential(name), frozenset())


def holds_a_secret(value: Any, name: object = None, owner: Any = None) -> bool:
    """Whether `redacted` would hide anything."""
    return redacted(value, name, owner) is not value


def _redacted(value: Any, is_credential: bool, ancestors: frozenset[int]) -> Any:
    """With `is_credential`, all text in the value is secret."""
    if isinstance(value, numbers.Number | enum.Enum | type | None) or _is_numeric_array(value):
        return value
    if isinstance(value, str | bytes):
        return _redacted_text(value, is_credential)
    if id(value) in ancestors:
        return Redaction("...")
    ancestors |= {id(value)}
    if dataclasses.is_dataclass(value) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return _redacted_record(value, is_credential, ancestors)
    if isinstance(value, Mapping):
        return _redacted_mapping(value, is_credential, ancestors)
    if isinstance(value, list | tuple | Set | deque):
        return _redacted_items(value, is_credential, ancestors)
    return _redacted_object(value, is_credential)


def _is_numeric_array(value: Any) -> bool:
    return hasattr(type(value), "dtype") and getattr(value.dtype, "kind", "f") not in "OSTU"


def _redacted_text(text: str | bytes, is_credential: bool) -> Any:
    if is_credential and text:
        return Redaction()
    if isinstance(text, bytes):
        clean = scrubbed(text.decode("latin-1")).encode("latin-1")
    else:
        clean = scrubbed(text)
    if clean == text:
        return text
    return clean


def _redacted_record(record: Any, is_credential: bool, ancestors: frozenset[int]) -> Any:
    if dataclasses.is_dataclass(record):
        is_visible = {field.name: field.repr for field in dataclasses.fields(record)}
    else:
        is_visible = dict.fromkeys(record._fields, True)
    given = {name: getattr(record, name, None) for name in is_visible}
    visible = {name: value for name, value in given.items() if is_visible[name]}
    clean = _redacted_mapping(visible, is_credential, ancestors)
    if clean is visible and all(is_visible.values()):
        return record
    fields = (f"{name}={clean.get(name, Redaction())!r}" for name in given)
    return Redaction(f"{type(record).__name__}({', '.join(fields)})")


def _redacted_mapping(
    mapping: Mapping[Any, Any], is_credential: bool, ancestors: frozenset[int]
) -> Mapping[Any, Any]:
    clean = {}
    has_changed = False
    for key, item in mapping.items():
        clean_key = _redacted(key, False, ancestors)
        clean[clean_key] = _redacted(item, is_credential or names_a_credential(key), ancestors)
        has_changed |= clean_key is not key or clean[clean_key] is not item
    if has_changed:
        return clean
    return mapping


def _redacted_items(items: Any, is_credential: bool, ancestors: frozenset[int]) -> Any:
    clean = []
    has_changed = False
    for item in items:
        # Pairs stand in for a dict where a value must be hashable.
        if type(item) is tuple and len(item) == 2 and names_a_credential(item[0]):
            clean_item = _redacted(item[1], True, ancestors)
            clean.append(item if clean_item is item[1] else (item[0], clean_item))
        else:
            clean.append(_redacted(item, is_credential, ancestors))
        has_changed |= clean[-1] is not item
    if not has_changed:
        return items
    if isinstance(items, tuple):
        return tuple(clean)
    if isinstance(items, Set):
        return Redaction(f"{{{', '.join(sorted(map(repr, clean)))}}}")
    return clean


def _redacted_object(value: Any, is_credential: bool) -> Any:
    """Of any other class, only the text that it prints as is known."""
    is_path = isinstance(value, os.PathLike)
    if is_credential and not (is_path or callable(value)):
        return Redaction()
    try:
        text = str(value) if is_path else repr(value)
    except Exception:  # What cannot be printed shows nothing.
        return value
    if (clean := scrubbed(text)) != text:
        return Redaction(clean)
    return value


def fingerprint(text: str, salt: str | None) -> str:
    """A suffix that changes with `text`, and does not give it away.

    Args:
        text: What must not be shown.
        salt: Makes the result the same in any process, so that it can be stored. Each guess at
            `text` then costs a slow hash. Without a salt, the key is one that only this process
            has.
    """
    if salt is None:
        data = text.encode(errors="backslashreplace")
        return f" #{hmac.digest(_PROCESS_KEY, data, 'sha256')[:4].hex()}"
    return _FINGERPRINT + slow_hash(text, salt)


@functools.lru_cache(maxsize=64)
def slow_hash(text: str, salt: str) -> str:
    """Sixteen hexadecimal digits, which are slow to compute, so that guessing `text` is too."""
    data = text.encode(errors="backslashreplace")
    return hashlib.scrypt(data, salt=salt.encode(), n=2**14, r=8, p=1, dklen=8).hex()


def has_fingerprint(stored: str) -> bool:
    """Whether `stored` was written with a salted `fingerprint` in place of its secrets."""
    return _FINGERPRINT in stored
