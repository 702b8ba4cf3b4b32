site_name: numpyro_fiducial
site_description: Fiducial inference on JAX, NumPyro and ArviZ
theme:
  name: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
markdown_extensions:
  - toc:
      permalink: true
exclude_docs: "*.py"
nav:
  - index.md
  - quickstart.md
  - concepts.md
  - Guide:
      - writing-models.md
      - guarantees.md
      - decisions.md
      - bayes.md
      - results.md
      - plots.md
      - studies.md
  - Models:
      - ready-models.md
      - applied-models.md
      - papers.md
  - How to:
      - howto-reliability.md
      - howto-tolerance.md
      - howto-environment.md
      - howto-laboratories.md
      - howto-measurement.md
  - Reference:
      - limits.md
      - performance.md
      - api.md
      - architecture.md
