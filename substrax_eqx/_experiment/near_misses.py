"""Methods and fields whose names are nearly a hook's or a setting's, and so would be ignored.

Such a name is fine for a helper. What tells the two apart is whether anything reads it once the
hooks have run.
"""

import difflib
import re
from collections.abc import Collection, Iterator

from .chosen import FIELD_NAMES
from .experiment import HOOKS, Experiment
from .markers import Marker, fields_of, names_marked

_NAMES_ELSEWHERE = {
    "configure_optimizers": "optimizer",
    "training_step": "loss",
    "validation_step": "metrics",
}
_VERB = re.compile(r"^(build|compute|configure|create|init|make)_")
# A getter is usually for the user's own code. But where these are left out, training changes
# without a sign.
_GETTER = re.compile(r"^get_(?=optimi|param|schedul)")
_SIMILAR_HOOK = 0.82
_SIMILAR_SETTING = 0.9
_SHORTEST_SETTING = 7  # A shorter name is close to too many words.


def unread_near_misses(experiment: Experiment, given: Collection[str]) -> list[str]:
    """A message for each. `given` holds the settings that a keyword or a field gives."""
    cls = type(experiment)
    found = [*_near_hooks(experiment), *_near_settings(cls, given)]
    return [message for name, message in found if name not in vars(cls)["__names_read__"]]


def _near_hooks(experiment: Experiment) -> Iterator[tuple[str, str]]:
    cls = type(experiment)

    def depth(name: str) -> int:
        return next(i for i, base in enumerate(cls.__mro__) if name in vars(base))

    for name in sorted(set(dir(cls)) - set(dir(Experiment)) - vars(experiment).keys()):
        if name.startswith("_") or not callable(getattr(cls, name)):
            continue
        hook = _nearest_hook(name)
        if hook and depth(name) < depth(hook):  # It may be meant to override a base class's.
            message = (
                f"{cls.__name__}.{name} is not a hook, so it would never be called. Did you mean "
                f"{hook!r}? If it is a helper, start its name with an underscore."
            )
            yield name, message


def _nearest_hook(name: str) -> str | None:
    for form in (_NAMES_ELSEWHERE.get(name, name), _VERB.sub("", name), _GETTER.sub("", name)):
        if close := difflib.get_close_matches(form, HOOKS, 1, cutoff=_SIMILAR_HOOK):
            return close[0]
    return None


def _near_settings(cls: type, given: Collection[str]) -> Iterator[tuple[str, str]]:
    for name in names_marked(cls, Marker.HOST):
        close = difflib.get_close_matches(name, FIELD_NAMES, 1, cutoff=_SIMILAR_SETTING)
        if close and len(name) >= _SHORTEST_SETTING and close[0] not in {*given, *fields_of(cls)}:
            message = (
                f"{cls.__name__}.{name} is not a setting, and no hook reads it. "
                f"Did you mean {close[0]!r}?"
            )
            yield name, message
