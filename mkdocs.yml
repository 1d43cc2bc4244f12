site_name: warpfit
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [tools/manual_site.py]
theme:
  name: mkdocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: source/

nav:
  - Home: index.md
  - Guides:
      - Fine-tuning: fine-tuning.md
      - Deploying from C++: export.md
      - Writing a kernel: tutorial.md
  - Manual:
      - pytorch.md
      - c-api.md
      - templates.md
      - deployment.md
      - models.md
      - architecture.md
  - Benchmarks: benchmarks.md
  - Interfaces:
      - reference/command.md
      - reference/python.md
      - C: source/runtime/include/warpfit/warpfit.h.md
      - C++: source/runtime/include/warpfit/warpfit.hpp.md
      - reference/ops.md
      - reference/builtins.md
      - reference/declarations.md
  - Reference:
      - reference/recognition.md
      - reference/training.md
      - reference/packing.md
      - reference/adapters.md
      - reference/experts.md
      - reference/hybrid.md
      - reference/inference.md
      - reference/hopper.md
      - reference/fusion.md
      - reference/exported.md
      - reference/cache.md
      - reference/optimize.md
      - reference/inspect.md
      - reference/write.md
  - Project:
      - contributing.md
      - changelog.md
