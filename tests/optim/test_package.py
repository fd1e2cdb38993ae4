import ast
import sys
from pathlib import Path

from substrax_eqx import optim


def test_the_adapter_imports_nothing_of_the_trainer():
    folder = Path(optim.__file__).parent
    imported = set()
    for file in folder.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {name.name for name in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add("." * node.level + (node.module or ""))
    siblings = {f".{file.stem}" for file in folder.glob("*.py")}
    outside = imported - siblings
    packages = {name.partition(".")[0] for name in outside} - sys.stdlib_module_names
    assert packages == {"equinox", "jax", "jaxtyping", "optax"}
    assert not [name for name in outside if "._" in name]
