# `mkdocs serve` shows the manual as a site, and `mkdocs build` writes it to site/.
site_name: tdahub
site_description: Benchmarks for training data attribution
strict: true
hooks: [scripts/docs_site.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, src]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site then asks no other server for anything.
  features: [navigation.sections, navigation.tabs, navigation.footer, toc.integrate, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-,:=()\[\]"/]+|\.(?!\d)' # so that Benchmark.evaluate is two words
  - mkdocstrings:
      custom_templates: docs/.templates
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_labels: false
            line_length: 80
            signature_crossrefs: true
            # An attribute is described by its class, and an overridden method by its base.
            show_if_no_docstring: false
            show_attribute_values: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - leaderboard.md # The hook writes this from the stored results.
  - Guides:
      - guides/evaluate_a_method.md
      - guides/write_a_gradient_method.md
      - guides/make_a_table.md
      - guides/bring_your_model.md
      - guides/publish_a_benchmark.md
      - guides/run_a_board.md
      - guides/debug_a_prediction.md
      - guides/choosing.md
      - tutorial.md
  - Reference:
      - Benchmarks:
          - reference/glossary.md
          - reference/tasks.md
          - reference/audits.md
          - reference/retraining.md
          - reference/evaluators.md
      - Methods:
          - reference/explainers.md
          - reference/many_rows.md
          - reference/wrappers.md
          - reference/caching.md
      - Scores:
          - reference/scores.md
          - reference/metrics.md
      - Recipes:
          - reference/cards.md
          - reference/data.md
          - reference/models.md
          - reference/objectives.md
          - reference/extending.md
      - Sharing:
          - reference/hub.md
          - reference/boards.md
          - reference/formats.md
      - The rest:
          - reference/limits.md
          - reference/quanda.md
  - API: [] # The hook fills this in.
  - results.md
  - CHANGELOG.md
  - Contributing:
      - CONTRIBUTING.md
      - architecture.md
