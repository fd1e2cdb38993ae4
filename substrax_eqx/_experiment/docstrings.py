"""The strings that describe fields and settings, for `--help` and the manual."""

import ast
import contextlib
import inspect
import itertools
import textwrap


def field_docstrings(cls: type) -> dict[str, str]:
    """The string under each field that the class itself declares.

    Only the source has these, so there are none for a class whose source is out of reach.
    """
    found = {}
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        definition = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
        if isinstance(definition, ast.ClassDef):
            for pair in itertools.pairwise(definition.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = inspect.cleandoc(text)
    return found
