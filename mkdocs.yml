site_name: substrax_eqx
site_description: A functional trainer for Equinox.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
extra_css: [tables.css]
hooks: [docs/settings_table.py]
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Overview: index.md
  - Manual:
      - experiments.md
      - training.md
      - settings.md
      - data.md
      - optimization.md
      - schedules.md
      - steering.md
      - manual-mode.md
      - checkpoints.md
      - continuing.md
      - logging.md
      - debugging.md
      - scale.md
      - sweeps.md
      - testing.md
      - export.md
      - command-line.md
      - examples.md
  - Background:
      - compiling.md
      - performance.md
      - migrating.md
      - run-directory.md
      - architecture.md
  - api.md
