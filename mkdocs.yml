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

extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - The data: data.md
  - Guides:
      - Describe and validate a team: guides/team.md
      - Wrap an env: guides/wrap-an-env.md
      - Write an env: guides/write-an-env.md
      - A network for each kind, or one for all: guides/networks.md
      - Recurrent policies: guides/recurrent.md
      - Entities and graphs: guides/entities.md
      - A replay buffer: guides/replay-buffer.md
      - Self-play against a pool: guides/self-play.md
      - Evaluate and film: guides/evaluate.md
      - Another team size: guides/team-size.md
      - More cores and machines: guides/scale.md
      - Deploy and export: guides/deploy.md
      - Data on disk: guides/disk.md
  - Reference:
      - API: api.md
      - Specs: specs.md
      - Stacks: stacks.md
      - PettingZoo: pettingzoo.md
      - VMAS and Gymnasium: simulators.md
      - Gymnasium spaces: spaces.md
      - Environments: envs.md
      - Transforms: transforms.md
      - Vectors: vector.md
      - Views and policy heads: views.md
      - File formats: files.md
      - Command line: cli.md
      - Bridges: bridges.md
      - Coming from TorchRL: from-torchrl.md
      - Edge cases: edge-cases.md
  - The project:
      - Training examples: training.md
      - Performance: performance.md
      - Limits: limits.md
      - Architecture: architecture.md
