# `make docs` builds the site into site/, where index.html opens with no server and no network.
site_name: trainlib
strict: true
use_directory_urls: false # Each page then keeps its folder, so that <img src="x.png"> works.

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: |
  *.py
  __pycache__/

hooks:
  - docs/site_hooks.py

watch:
  - README.md

theme:
  name: material
  font: false # It would come from the network.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify # The anchors that GitHub makes.
        kwds:
          case: lower

nav:
  - Home: index.md # README.md, which the hook brings in.
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - How-tos:
      - how-to/fine-tune.md
      - how-to/several-optimizers.md
      - how-to/contrastive.md
      - how-to/lora.md
      - how-to/metrics.md
      - how-to/bad-step.md
      - how-to/stages.md
      - how-to/sweep.md
      - how-to/cluster.md
      - step.md
      - library.md
  - Recipes:
      - images.md
      - depth.md
      - navigation.md
      - frame_order.md
      - anticipation.md
      - language.md
  - Reference:
      - config.md
      - recipes.md
      - checkpoints.md
      - api.md
      - optimization.md
      - metrics.md
      - contrastive.md
      - text_classification.md
      - resume.md
      - replay.md
      - tools.md
      - gpus.md
      - scaling.md
  - About:
      - performance.md
      - migrating.md
      - architecture.md
