site_name: torchrl-groupstack
theme: readthedocs
hooks: [scripts/docs_pages.py]
use_directory_urls: false
extra_css: [tables.css]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
nav:
  - Home: index.md
  - Install: install.md
  - Stack an env: [transforms.md, from-stack.md]
  - Run a VMAS script on Unity: [scripts.md, unity.md, parallel.md]
  - Come from mlagents-learn: [from-mlagents.md, learn.md, evaluate.md, networks.md, cluster.md]
  - Write your own loop: [training.md, collector.md, imitation.md, example.md]
  - Into Unity, and without it: [export.md, check.md, standin.md]
  - Look things up: [results.md, reference.md, api.md, link.md, CHANGELOG.md, contributing.md]
