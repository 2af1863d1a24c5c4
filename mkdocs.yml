site_name: marlspec
site_description: Specs and environments for multi-agent reinforcement learning with unlike agents
strict: true
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Light mode}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/fence_examples.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            # Docstrings leave types to the signatures, and describe only the arguments that need it.
            docstring_options: {warn_missing_types: false}

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Specs:
      - Leaves and composites: specs.md
      - Stacks: stacks.md
      - Consolidation: consolidation.md
  - Environments:
      - PettingZoo: pettingzoo.md
      - VMAS and Gymnasium: simulators.md
      - Gymnasium spaces: spaces.md
      - Running and writing envs: envs.md
      - Checking: checking.md
      - Transforms: transforms.md
      - Many environments: vector.md
  - Learning:
      - Views and policy heads: views.md
      - From rollout to loss: learning.md
      - Training: training.md
  - Tools:
      - Files: files.md
      - Command line: cli.md
      - Bridges: bridges.md
      - Coming from TorchRL: from-torchrl.md
  - Reference:
      - Performance: performance.md
      - Architecture: architecture.md
      - Limits: limits.md
      - API: api.md
