site_name: reelfeed
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
nav:
  - index.md
  - Get started: [first-lora.md, own-loop.md, how-it-works.md, troubleshooting.md]
  - Switch from another tool: [other-trainers.md, migrating.md, migrating-nemo.md, migrating-vjepa2.md]
  - Prepare data: [datasets.md, several-datasets.md, columns.md, planning.md, cleaning.md, captions.md, report.md, cache.md, media.md]
  - Train: [training.md, runs.md, optimizers.md, memory.md, families.md, ltx-2.md, model-files.md, editing.md]
  - Feed your own loop: [loader.md, own-dataset.md, pixels.md, sound.md, scaling.md]
  - Measure: [performance.md, sweep.md, synthetic.md]
  - Reference:
      - reference/README.md
      - limits.md
      - Commands:
          - reference/demo.md
          - reference/scan.md
          - reference/plan.md
          - reference/caption.md
          - reference/encode.md
          - reference/train.md
          - reference/sample.md
          - reference/sweep.md
          - reference/check.md
          - reference/cache.md
          - reference/proxy.md
          - reference/download.md
          - reference/other-flags.md
      - Python: [reference/api.md, reference/api-families.md, reference/api-editing.md, reference/api-synthetic.md]
  - architecture.md
