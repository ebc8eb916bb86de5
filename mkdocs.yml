site_name: fnn
site_description: Neural networks on JAX, in which a model is an immutable config
strict: true
use_directory_urls: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: /hooks/
not_in_nav: /repository/
watch: [README.md, fnn]

hooks:
  - docs/hooks/repository.py
  - docs/hooks/reference.py

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to light mode }

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks/docstrings.py]
            docstring_style: null
            filters: ["!^_", "!^tree_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            line_length: 92

nav:
  - Home: index.md
  - installing.md
  - examples.md
  - concepts.md
  - writing-a-layer.md
  - migrating.md
  - mistakes.md
  - Layers:
      - layers/basic.md
      - layers/activations.md
      - layers/norms.md
      - layers/spatial.md
      - layers/recurrent.md
      - layers/attention.md
      - layers/losses.md
  - streaming.md
  - training.md
  - sharding.md
  - files.md
  - pretrained.md
  - generation.md
  - inspecting.md
  - surgery.md
  - performance.md
  - architecture.md
  - Reference:
      - reference/core.md
      - reference/layers.md
      - reference/tools.md
      - reference/checkpoint.md
      - reference/initializers.md
      - reference/training.md
      - reference/pretrained.md
      - reference/ir.md
      - reference/testing.md
      - reference/burn.md
