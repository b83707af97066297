site_name: tl_trajectory
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/hooks.py]
exclude_docs: "*.py"
extra_css: [site.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - index.md
      - guide.md
      - questions.md
      - recipes.md
      - glossary.md
  - Methods:
      - methods/reading.md
      - methods/answers.md
      - methods/chains.md
      - methods/lenses.md
      - methods/margins.md
      - methods/geometry.md
      - methods/patching.md
      - methods/circuits.md
      - methods/inside.md
      - methods/steering.md
  - Using it:
      - data.md
      - benchmarks.md
      - models.md
      - interface.md
      - long-runs.md
      - results.md
      - cli.md
      - reference.md
  - Evidence:
      - intervals.md
      - replication.md
      - performance.md
  - Project:
      - changelog.md
      - architecture.md
