"""Nothing that the trainer shows or writes holds a secret. Every secret here contains `S3C`."""

import argparse
import collections
import dataclasses
import functools
import json
import re
import zlib
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import substrax_eqx as sx
from substrax_eqx._core.secrets import names_a_credential, redacted, scrubbed
from substrax_eqx._experiment.describe import graph_constants, shown
from tests.common import Regression, assert_same_run, batches
from tests.store.helpers import contents, plain

CREDENTIALS = """token hf_token HF_TOKEN accessToken hftoken api_key apiKey apikey wandb_api_key
    openai_key aws_secret_access_key aws_access_key_id client_secret password db_passwd dbpassword
    passphrase credentials Authorization X-Api-Key private_key auth api_tokens db_pass
    vault_token"""
HARMLESS = """tokenizer tokenizer_name max_tokens pad_token eos_token mask_token special_tokens
    token_type token_pattern sort_key label_key key keys monkey author passes secretary
    password_file api_key_env next_page_token tokens_per_batch forward_pass"""


def test_names():
    assert [name for name in CREDENTIALS.split() if not names_a_credential(name)] == []
    assert [name for name in HARMLESS.split() if names_a_credential(name)] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://me:S3C@db/runs", "postgresql://<hidden>@db/runs"),
        ("postgresql:/me:S3C@db/runs", "postgresql:/<hidden>@db/runs"),
        ("redis://:S3C@db:6379", "redis://<hidden>@db:6379"),
        ("mysql://me:S3C/S3C@S3C#?@db", "mysql://<hidden>@db"),
        ("git+https://S3C@host/a.git", "git+https://<hidden>@host/a.git"),
        ("https://host/a?v=1&token=S3C&w=2", "https://host/a?v=1&token=<hidden>&w=2"),
        ("https://host/a?X-Amz-Signature=S3C", "https://host/a?X-Amz-Signature=<hidden>"),
        ("url='https://host?key=S3C'", "url='https://host?key=<hidden>'"),
        ("no http://a:S3C@x, or http://b:S3C@y", "no http://<hidden>@x, or http://<hidden>@y"),
        ("host=db password=S3C user=me", "host=db password=<hidden> user=me"),
        ('{"api_key": "S3C S3C", "n": "1"}', '{"api_key": <hidden>, "n": "1"}'),
        ("https://host:8080/a@v1", None),
        ("hf://datasets/org/name@main", None),
        ("ssh://git@host/a.git", None),
        ("me@host.org, key=label, pad_token='<pad>', token=None", None),
    ],
)
def test_scrubbing_text(text, expected):
    assert scrubbed(text) == (expected or text)
    assert scrubbed(scrubbed(text)) == scrubbed(text)


@dataclasses.dataclass(frozen=True)
class Hub:
    repo: str = "org/name"
    token: str = "S3C-hub"
    pin: int = dataclasses.field(default=733_001, repr=False)


class Client(eqx.Module):
    weights: jax.Array
    api_key: str = eqx.field(static=True, default="S3C-module")


Login = collections.namedtuple("Login", ["user", "password"])


@pytest.mark.parametrize(
    "value",
    [
        Hub(),
        [{"deep": (Hub(),)}],
        Login("me", "S3C"),
        {"credentials": {"id": ["S3C"]}},
        {"https://me:S3C@host": 1},
        (("Authorization", "S3C"),),
        frozenset({"https://me:S3C@host"}),
        {"password": b"S3C"},
        Path("https://me:S3C@host"),
        argparse.Namespace(token="S3C"),
        functools.partial(print, api_key="S3C"),
        "x://me:S3C@h" + "o" * 100,
    ],
)
def test_nested_values(value):
    assert "S3C" in repr(value)
    assert not re.search("S3C|733", shown(value) + repr(redacted(value)))


def test_a_value_without_secrets_is_left_as_it_is():
    value = {"pad_token": "<pad>", "token": 5, "hf_token": None, "a": [jnp.ones(2), Path("a")]}
    assert redacted(value) is value


def test_a_list_that_holds_itself():
    value: list[Any] = ["https://me:S3C@host"]
    value.append(value)
    assert repr(redacted(value)) == "['https://<hidden>@host', ...]"


class Private(Regression):
    hf_token: str = "S3C-host"
    database: str = "postgresql://me:S3C-url@localhost/runs"
    licence: str = eqx.field(default="S3C-declared", repr=False)
    hub: Hub = Hub()
    env: dict[str, str] = eqx.field(default_factory=lambda: {"API_KEY": "S3C-env", "LANG": "C"})
    mirrors: tuple[str, ...] = ("https://S3C-user@host",)
    api_key: sx.GraphConst[str] = "S3C-const"
    source: sx.GraphConst[Hub] = Hub()
    offset: sx.Device[float] = eqx.field(default=733.25, repr=False)
    client: sx.Device[Client] = eqx.field(default_factory=lambda: Client(jnp.ones(1)))
    tokenizer: str = "gpt2"
    pad_token: str = "<pad>"


LEAK = re.compile(r"S3C|733001|733\.25")


def leaking_files(folder):
    return [p.name for p, data in contents(folder).items() if LEAK.search(data.decode("latin-1"))]


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    path = tmp_path_factory.mktemp("private")
    loggers = [sx.loggers.JSONLines(path / "log.jsonl"), sx.loggers.TensorBoard()]
    return path, plain(Private(), run_dir=path, loggers=loggers).train(until=2)


def test_no_file_or_display_holds_a_secret(private):
    path, run = private
    assert leaking_files(path) == []
    texts = [run, run._repr_html_(), run.experiment, sx.load(Private(), path)]
    assert not LEAK.search("".join(map(str, texts)))
    settings = json.loads((path / "run.json").read_text())["settings"]
    assert (settings["tokenizer"], settings["pad_token"]) == ("gpt2", "<pad>")
    assert settings["database"] == "postgresql://<hidden>@localhost/runs"
    assert settings["hub"] == "Hub(repo='org/name', token=<hidden>, pin=<hidden>)"
    assert "hf_token=<hidden>" in repr(run.experiment)
    assert run.experiment.hf_token == "S3C-host"


@pytest.mark.parametrize("change", [{"api_key": "S3C-new"}, {"source": Hub(pin=1)}])
def test_a_changed_secret_graph_constant_is_noticed(private, change):
    changed = Private(**change)
    with pytest.raises(sx.SetupError, match=f"GraphConst {next(iter(change))} was") as caught:
        plain(changed, run_dir=private[0], resume=True)
    loaded = str(sx.load(changed, private[0]))
    assert f"{next(iter(change))} was" in loaded
    assert not LEAK.search(str(caught.value) + loaded)
    # What explains a compile:
    assert graph_constants(changed) != graph_constants(Private()) == graph_constants(Private())
    assert not LEAK.search(str(graph_constants(changed)))


def test_a_changed_secret_device_field_is_listed(private):
    assert "Changed" not in str(plain(Private(), run_dir=private[0], resume=True))
    report = str(plain(Private(offset=733.2501), run_dir=private[0], resume=True))
    assert "Device offset was" in report and not LEAK.search(report)


def test_each_run_has_its_own_fingerprints():
    assert graph_constants(Private(), "one run") != graph_constants(Private(), "another")


def test_a_checkpoint_that_holds_secrets_in_the_clear_resumes(tmp_path):
    """Version 0.1 stored them so."""
    plain(Private(), run_dir=tmp_path).train(until=2)
    file, manifest = (tmp_path / f"checkpoints/2/{n}.json" for n in ("checkpoint", "manifest"))
    record = json.loads(file.read_text())
    record["identity"]["GraphConst api_key"] = "'S3C-const'"
    record["identity"]["GraphConst source"] = "Hub(repo='org/name', token='S3C-hub', pin=733001)"
    record["choices"]["Device offset"] = "733.25"
    file.write_bytes(data := json.dumps(record).encode())
    entries = json.loads(manifest.read_text()) | {file.name: [len(data), zlib.crc32(data)]}
    manifest.write_text(json.dumps(entries))

    with pytest.raises(sx.SetupError, match="api_key was <hidden>") as caught:
        plain(Private(api_key="S3C-new"), run_dir=tmp_path, resume=True)
    assert not LEAK.search(str(caught.value))
    assert not LEAK.search(str(sx.load(Private(api_key="S3C-new"), tmp_path)))
    assert not LEAK.search(str(plain(Private(offset=1), run_dir=tmp_path, resume=True)))
    assert sx.load(Private(), tmp_path).step == 2
    resumed = plain(Private(), run_dir=tmp_path, resume=True, keep=1)
    assert "Changed" not in str(resumed)
    assert_same_run(resumed.train(), plain(Private()).train())
    assert leaking_files(tmp_path) == []


class Remote:
    """A loader that keeps its token and its address in its state."""

    def __init__(self, token, numbers_its_shards):
        self.state = {"token": token, "url": f"https://me:{token}@host/0", "next": 0}
        self.numbers_its_shards = numbers_its_shards
        self.reads = 0

    def __iter__(self):
        while True:
            self.reads += 1
            self.state["next"] += 1
            if self.numbers_its_shards:
                self.state["url"] = self.state["url"][:-1] + str(self.state["next"] % 10)
            yield batches()[(self.state["next"] - 1) % 8]

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


@pytest.mark.parametrize("numbers_its_shards", [False, True])
def test_a_loaders_state_is_stored_without_its_secrets(tmp_path, numbers_its_shards):
    settings = {"max_steps": 8, "run_dir": tmp_path, "resume": True}
    sx.setup(Regression(), Remote("S3C-old", numbers_its_shards), **settings).train(until=6)
    loader = Remote("S3C-new", numbers_its_shards)
    assert_same_run(sx.train(Regression(), loader, **settings), plain().train())
    assert leaking_files(tmp_path) == []
    assert loader.state["token"] == "S3C-new" and "S3C-new" in loader.state["url"]
    is_replayed = loader.reads >= 8
    assert is_replayed == numbers_its_shards


def test_help_hides_secret_defaults_and_their_flags_still_work(capsys):
    class Script(Private):
        backup: Hub | None = None
        whole: Hub = eqx.field(default=Hub(repo="S3C-repo"), repr=False)
        several: tuple[Hub, ...] = (Hub(),)

    for args in (["--help"], ["backup:hub", "--help"], ["--hf-tokn", "x"]):
        with pytest.raises(SystemExit):
            sx.cli(Script, lambda _: batches(), args)
    text = "".join(capsys.readouterr())
    assert not LEAK.search(text)
    assert all(part in text for part in ("--hub.token", "<hidden>", "org/name", "gpt2"))
    given = sx.cli(Script, lambda _: batches(), ["--hub.token", "S3C-flag"]).experiment
    assert (given.hub, given.hf_token) == (Hub(token="S3C-flag"), "S3C-host")
    assert given.env == {"API_KEY": "S3C-env", "LANG": "C"}
    assert not LEAK.search(capsys.readouterr().out)


@pytest.mark.parametrize(
    "wrong",
    [
        {"hf_token": b"S3C"},
        {"licence": ["S3C"]},
        {"source": {"token": "S3C"}},
        {"offset": "S3C"},
    ],
)
def test_an_error_about_a_field_hides_its_value(wrong):
    with pytest.raises(sx.SetupError, match="<hidden>") as caught:
        Private(**wrong)
    assert not LEAK.search(str(caught.value))


def test_a_loggers_failure_hides_its_address():
    class Unreachable(sx.loggers.JSONLines):
        def start(self, info):
            raise ConnectionError("no answer from memory://me:S3C@host")

    with pytest.warns(UserWarning, match="no answer from memory://<hidden>@host"):
        plain(loggers=[Unreachable("unused")]).train()


def test_a_sweep_hides_a_secret_in_its_table_and_its_folders(tmp_path):
    def sweep():
        over = {"offset": [733.25, 1]}
        return sx.sweep(Private(), batches(), over, run_dir=tmp_path, resume=True)

    assert not LEAK.search(f"{sweep()} {list(tmp_path.iterdir())}")
    assert leaking_files(tmp_path) == []
    # As version 0.1 named it.
    Path(sweep()[0]._trainable.directory).rename(tmp_path / "offset=733.25")
    sweep()
    assert len(list(tmp_path.iterdir())) == 2
