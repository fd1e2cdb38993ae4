"""The binding report, as text and in a notebook."""

import html.parser
import re

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax

import substrax_eqx as sx
from substrax_eqx._core.text import labelled, table
from substrax_eqx.optim import ParamGroup, PathContains, Rule
from tests.common import batches, xla_compiles
from tests.schedules.probes import Players, Probe, adamw, group, ramp


class Tuned(Probe):
    def optimizer(self):
        return adamw(weight_decay_filter=~PathContains("head"), gradient_clip_norm=2.0)

    def param_groups(self):
        backbone = group("backbone", learning_rate=0.01, weight_decay=0.5, anchor="init")
        return backbone | group("stem", ratio=0)

    def schedules(self):
        return {
            "weight": ramp(1),
            "count": 3,
            "opt": {"default": {"learning_rate": lambda total: optax.constant_schedule(0.1)}},
        }


REPORT = """\
Schedule                   resolves to   kind                    from
-------------------------  ------------  ----------------------  ----
weight                     Device field  varying                 hook
count                      Device field  constant 3              hook
opt.default.learning_rate  opt: default  varying (optax, t - 1)  hook

Group     rate     ratio  anchor  decay  rule   parameters
--------  -------  -----  ------  -----  -----  ----------
backbone  0.01     0.1    init    0.5    adamw  2
stem      frozen   0      -       -      -      2
default   varying  1      zero    0.01   adamw  2

Horizon          8 steps: 2 epochs of 8 batches, 2 batches a step
Clipping         max_norm=2
Settings         accum=2 (keyword), max_steps=8 (field)
Device           weight=1, momentum=0.5, count=1, flag=False, vector=None
GraphConst       depth=1
Host             groups=None, max_steps=8
Kept from decay  head"""


def rows(run):
    return [re.split(r" {2,}", line) for line in sx.binding_report(run).splitlines()]


def test_the_whole_report_goes_to_str_and_to_loggers_and_computes_nothing():
    reports = []

    class Listener:
        def start(self, info):
            reports.append(info.report)

        def log(self, step, metrics): ...
        def close(self): ...

    run = sx.setup(Tuned(), batches(), accum=2, val=None)
    with xla_compiles() as compiled:
        assert sx.binding_report(run) == REPORT
    assert not compiled
    run = sx.train(Tuned(), batches(), accum=2, loggers=[Listener()])
    assert reports == [sx.binding_report(run)]
    assert str(run).startswith("Run of Tuned, step 8 of 8\n") and str(run).endswith(reports[0])


def test_it_shows_what_the_step_applies_and_not_what_the_config_said():
    found = rows(sx.setup(Tuned(), schedules={"learning_rate": 0.5, "max_norm": 7}))
    assert ["learning_rate", "opt: backbone, default", "constant 0.5", "keyword"] in found
    assert ["backbone", "0.05", "0.1", "init", "0.5", "adamw", "2"] in found
    assert ["Clipping", "max_norm=7"] in found
    assert ["Clipping", "max_norm=varying"] in rows(
        sx.setup(Tuned(), schedules={"max_norm": ramp(1)})
    )


def test_a_key_that_others_override_everywhere_says_so():
    run = sx.setup(Probe(), schedules={"learning_rate": 1, "opt.default.learning_rate": 2})
    assert ["learning_rate", "opt: nothing (overridden)", "constant 1", "keyword"] in rows(run)


def test_a_factorys_default_decay_is_shown():
    run = sx.setup(Probe(), optimizer=Rule(optax.lion, learning_rate=0.1))
    assert ["default", "0.1", "1", "zero", "0.001", "lion", "6"] in rows(run)


def test_raw_transformations_show_only_what_is_known():
    assert ["default", *"----", "optax", "6"] in rows(sx.setup(Probe(), optimizer=optax.sgd(1)))
    injected = optax.inject_hyperparams(optax.sgd)
    labels = {"backbone": "slow", "head": "fast", "stem": "fast"}
    parts = optax.partition({"slow": injected(0.25), "fast": injected(0.5)}, labels)
    assert ["slow", "0.25", *"---", "optax", "-"] in rows(sx.setup(Probe(), optimizer=parts))


def test_manual_mode_has_a_row_for_each_rule():
    found = rows(sx.setup(Players(), schedules={"opt.pair.right.learning_rate": 2}))
    assert ["solo", "0.1", "1", "-", "-", "sgd", "2"] in found
    assert ["pair.right.slow", "1", "0.5", "-", "-", "sgd", "2"] in found


def test_a_thousand_leaves_and_long_names_fit_a_screen_or_two():
    class Large(Probe):
        note: str = "word " * 1000
        sizes: tuple = tuple(range(10_000))

        def loss(self, model, batch):
            return model["head"].sum()

    name = "the_pretrained_encoder_of_images_and_of_text"
    layers = [{"weight": np.ones(1), "bias": np.ones(1)} for _ in range(485)]
    others = {"x" * (3 * i + 1): {"bias": np.ones(1)} for i in range(29)}
    groups = {
        name: ParamGroup(PathContains("x")),
        "rest": ParamGroup(PathContains("layers"), ratio=0),
    }
    run = sx.setup(
        Large(groups=groups),
        model={"head": jnp.ones(1), "layers": layers, **others},
        optimizer=adamw(weight_decay_filter=~PathContains("bias")),
        schedules={f"opt.{name}.learning_rate": lambda total: optax.constant_schedule(1)},
    )
    lines = str(run).splitlines()
    assert max(map(len, lines)) <= 80 and len(lines) <= 50
    assert "and 17 more" in lines[-1]


def test_leaves_kept_from_decay_are_counted_by_pattern():
    layers = [eqx.nn.LayerNorm(1) for _ in range(7)]

    class Deep(Probe):
        def loss(self, model, batch):
            return model["head"].sum()

    config = adamw(weight_decay_filter=PathContains("head"))
    run = sx.setup(Deep(), model={"head": jnp.ones(1), "layers": layers}, optimizer=config)
    assert rows(run)[-1] == ["Kept from decay", "layers.*.weight (7), layers.*.bias (7)"]


def test_a_narrow_table_wraps_and_loses_nothing():
    assert table(["a", "b"], [["one.two.three", "four, five"]], 17).splitlines() == [
        "a        b",
        "-------  --------",
        "one.     four,",
        " two.     five",
        " three",
    ]


def test_markup_stays_text_and_wide_characters_line_up():
    assert table(["[bold]a", "b"], [["学習率", ":smile:"]]).splitlines() == [
        "[bold]a  b",
        "-------  -------",
        "学習率   :smile:",
    ]
    assert labelled("Host", ["[/] a", "b c", "x" * 9], 5, 13).splitlines() == [
        "Host [/] a,",
        "     b c,",
        "     xxxxxxxx",
        "     x",
    ]


def test_hostile_names_stay_text():
    tags, texts = [], []

    class Page(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)

        def handle_data(self, data):
            texts.append(data)

    names = ["</pre><img src=x>", "a\nb\x1b[2J"]
    groups = {
        name: ParamGroup(PathContains(p)) for name, p in zip(names, ["head", "stem"], strict=True)
    }
    run = sx.setup(Probe(groups=groups))
    Page().feed(run._repr_html_())
    assert tags == ["pre"] and "".join(texts) == str(run)
    assert names[0] in str(run) and r"a\nb\x1b[2J" in str(run) and "\x1b" not in str(run)
