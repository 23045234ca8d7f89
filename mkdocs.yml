site_name: refseg_fast
site_description: Referring segmentation for PyTorch, on fused kernels
use_directory_urls: false  # So that the built pages also work as plain files.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/root_files.py]
exclude_docs: |
  /root_files.py
  __pycache__/
  *.dot
watch: [README.md, CHANGELOG.md, refseg_fast]

theme:
  name: mkdocs
  highlightjs: false  # It would be fetched from a third party.

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false  # The sources are read and not imported, so no build is needed.
            docstring_options: { warn_missing_types: false, returns_named_value: false, returns_multiple_items: false }
            docstring_section_style: list
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - install.md
  - Tasks:
      - prediction.md
      - training.md
      - evaluation.md
      - papers.md
      - modules.md
      - extending.md
      - shipping.md
      - contributing.md
  - Reference:
      - models.md
      - starter.md
      - data.md
      - encoders.md
      - runs.md
      - operators.md
      - gpu.md
      - performance.md
      - benchmarks.md
      - CHANGELOG.md
  - API:
      - api/index.md
      - api/prediction.md
      - api/scoring.md
      - api/training.md
      - api/modules.md
      - api/operators.md
      - api/models.md
  - Inside:
      - architecture.md
      - kernels.md
      - kernels-convolution.md
      - kernels-cuda.md
      - kernels-triton.md
