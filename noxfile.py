"""Every check. `nox` runs the quick ones; name a longer one with `nox -s`."""

from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.sessions = ["lint", "types", "tests", "docs"]

PROJECT = nox.project.load_toml("pyproject.toml")
# The oldest and the newest Python bring the oldest and the newest jax that is supported.
PYTHONS = ["3.11", "3.13"]


def install(session: nox.Session, extras: str, *groups: str) -> None:
    session.install("-e", f".[{extras}]", *nox.project.dependency_groups(PROJECT, *groups))


@nox.session(python=PYTHONS)
def tests(session: nox.Session) -> None:
    install(session, "test")
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache")


@nox.session
def types(session: nox.Session) -> None:
    install(session, "test,finetune", "lint")
    session.run("pyright")


@nox.session
def docs(session: nox.Session) -> None:
    session.install(*nox.project.dependency_groups(PROJECT, "docs"))
    session.run("mkdocs", "build", "--strict")


@nox.session
def notebooks(session: nox.Session) -> None:
    """Runs the notebooks, and stores their outputs in them."""
    install(session, "examples", "notebooks")
    session.run(
        "jupyter", "execute", "--inplace", *map(str, sorted(Path("notebooks").glob("*.ipynb")))
    )


@nox.session
def kills(session: nox.Session) -> None:
    """Kills a run 100 times and a branching job 25 times, and checks each resume to the bit."""
    install(session, "test")
    session.install("torch")
    session.run(
        "pytest", "-m", "slow", "tests/store/test_kills.py", "-k", "killed", *session.posargs
    )


@nox.session
def signals(session: nox.Session) -> None:
    """Sends SIGTERM to 50 runs with DataLoader workers, and raises at each line of the loop."""
    install(session, "test")
    session.install("torch")
    files = ["tests/store/test_kills.py", "tests/loop/test_any_line.py"]
    session.run("pytest", "-m", "slow", *files, "-k", "not killed", *session.posargs)


@nox.session
def slow(session: nox.Session) -> None:
    """The longer tests, and the examples in full. The fine-tune downloads distilgpt2."""
    install(session, "test,finetune")
    session.install("torch", "transformers")
    elsewhere = ["--ignore=tests/store/test_kills.py", "--ignore=tests/loop/test_any_line.py"]
    session.run("pytest", "-m", "slow", *elsewhere, *session.posargs)


@nox.session
def benchmarks(session: nox.Session) -> None:
    """All of them, or those named: `nox -s benchmarks -- compare startup`."""
    install(session, "test")
    session.install("flax", "keras", "lightning")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)
