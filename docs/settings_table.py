"""A hook for mkdocs that writes the table of `settings.md` from the package's list of settings."""

from substrax_eqx._experiment.docstrings import field_docstrings
from substrax_eqx._experiment.settings import SETTINGS, Settings

PLACEHOLDER = "<!-- The table of settings -->"


def on_page_markdown(markdown: str, **_: object) -> str:
    """mkdocs calls this with the text of each page."""
    if PLACEHOLDER not in markdown:
        return markdown
    descriptions = field_docstrings(Settings)
    rows = [_row(name, descriptions[name]) for name in SETTINGS]
    header = ["| Setting | Default | Effect | Also a |", "|---|---|---|---|"]
    return markdown.replace(PLACEHOLDER, "\n".join([*header, *rows]))


def _row(name: str, description: str) -> str:
    setting = SETTINGS[name]
    effect = " ".join(description.split())
    if setting.needs and not setting.unless:
        effect += f" Needs `{setting.needs}`."
    forms = []
    if setting.from_field:
        forms.append("field")
    if setting.flag:
        forms.append("flag")
    return f"| `{name}` | `{setting.default!r}` | {effect} | {', '.join(forms)} |"
