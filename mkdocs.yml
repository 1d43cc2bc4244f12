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
      - tools.md
      - deployment.md
      - formats.md
      - architecture.md
  - Benchmarks: benchmarks.md
  - Reference:
      - reference/command.md
      - reference/python.md
      - C: source/runtime/include/warpfit/warpfit.h.md
      - C++: source/runtime/include/warpfit/warpfit.hpp.md
      - reference/builtins.md
      - reference/declarations.md
      - models.md
      - reference/exported.md
      - reference/measurements.md
  - Project:
      - contributing.md
      - changelog.md
