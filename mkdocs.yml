site_name: nullsight
strict: true
use_directory_urls: false  # so that the pages open from a folder
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Start:
      - Tutorial: tutorial.md
      - verdicts.md
      - how-to.md
      - auditors.md
      - support.md
      - glossary.md
  - Topics:
      - trees.md
      - scorecards.md
      - text.md
      - graphs.md
      - concepts.md
      - defences.md
  - Look-up:
      - reference.md
      - files.md
      - report-format.md
      - architecture.md
  - Measurements:
      - benchmarks.md
      - scoreboard.md
      - concept-results.md
      - papers.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            separate_signature: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]
