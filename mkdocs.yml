site_name: jbn
site_description: Batch normalization for JAX that stays right when a network is frozen, sharded or padded.
strict: true
# The site can then be read from a folder, without a server.
use_directory_urls: false
hooks: [scripts/site_pages.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - autorefs: {resolve_closest: true}
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            heading_level: 2
            members_order: alphabetical
            merge_init_into_class: true
            filters: ["!^_", "^__call__$"]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_members_full_path: true
            show_source: false

nav:
  - Home: index.md
  - Recipes:
      - recipes/index.md
      - recipes/fine-tuning.md
      - recipes/half-precision.md
      - recipes/teacher.md
      - recipes/adaptation.md
      - recipes/domains.md
      - recipes/conditional.md
      - recipes/crossq.md
      - recipes/padding.md
      - recipes/haiku.md
      - recipes/keras.md
      - recipes/equinox.md
  - fusion.md
  - freezing.md
  - model-tools.md
  - statistics.md
  - functions.md
  - devices.md
  - porting.md
  - weights.md
  - migrating.md
  - numerics.md
  - performance.md
  - commands.md
  - reference.md
  - architecture.md
  - CONTRIBUTING.md
  - CHANGELOG.md
