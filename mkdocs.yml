site_name: propagate
strict: true
use_directory_urls: false  # so that the site also works as plain files
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
extra_css: [site.css]

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            force_inspection: true  # a model's function and its docstring are made at import
            heading_level: 3
            line_length: 88
            members: false  # a class lists them in its docstring
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Tutorials:
      - install.md
      - tutorials/index.md
      - tutorials/sentinel1.md
      - tutorials/era5.md
      - tutorials/aerosol.md
      - tutorials/lidar.md
      - tutorials/shallow_water.md
  - Tasks:
      - products.md
      - xarray.md
      - jobs.md
      - regridding.md
      - reductions.md
      - tables.md
      - fits.md
      - chains.md
      - lidar.md
      - outputs.md
      - clusters.md
      - cloud.md
      - gpu.md
      - tuning.md
      - troubleshooting.md
  - Reference:
      - physics.md
      - inputs.md
      - conventions.md
      - api.md
      - reference.md
      - commands.md
      - accuracy.md
      - performance.md
      - CHANGELOG.md
  - Internals:
      - architecture.md
      - glossary.md
      - verification.md
      - formats.md
      - storage.md
      - cuda.md
