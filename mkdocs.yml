site_name: dask-sampling
site_description: Cluster-balanced samples from arrays too big for memory
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Getting started: index.md
  - Guides:
      - choosing.md
      - labels.md
      - tables.md
      - no-labels.md
      - reading.md
      - sources.md
      - converting.md
      - remote.md
      - clusters.md
      - cells.md
      - land-cover.md
      - spikes.md
      - training.md
      - cli.md
      - custom-source.md
  - Reference:
      - api.md
      - formats.md
      - performance.md
  - Development:
      - architecture.md
      - contributing.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            heading_level: 3
