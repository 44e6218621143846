# `make docs` builds the site into site/, where index.html opens with no server and no network.
site_name: trainlib
docs_dir: build/docs # docs/build_site.py fills it.
use_directory_urls: false # Each page then keeps its folder, so that <img src="x.png"> works.

theme:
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
  - Home: index.md # README.md
  - Start: [tutorial.md, everyday.md, notebooks.md, concepts.md, migrating.md]
  - Write your own: [recipes.md, metrics.md, contrastive.md, step.md, library.md]
  - Run: [config.md, optimization.md, runs.md, scaling.md, tools.md, replay.md]
  - Our recipes: [images.md, language.md, depth.md, navigation.md, video.md]
  - Look up: [errors.md, api.md, performance.md, architecture.md]
