site_name: iwfit_hf
site_dir: build/docs
use_directory_urls: false  # so that the pages open without a server
theme: readthedocs
extra_css: [tables.css]
exclude_docs: "*.py"

nav:
  - index.md
  - Guides:
      - guides/train_from_file.md
      - guides/swap_trainer.md
      - guides/wrong_labels.md
      - guides/neglected_groups.md
      - guides/update_model.md
      - guides/language_models.md
      - guides/many_devices.md
      - guides/publish.md
      - guides/serve.md
      - guides/repeat_papers.md
  - Reference:
      - commands.md
      - data.md
      - scores.md
      - trainer.md
      - finetuning.md
      - padding.md
      - report.md
      - compare.md
      - models.md
      - history.md
      - api.md
  - Project:
      - results.md
      - papers.md
      - departures.md
      - contributing.md

# `make docs` builds with --strict, which turns these warnings into errors.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/config_fields.py]
            heading_level: 3
            members: false
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
