site_name: RepairGym
site_description: Train language models to repair code, with rewards from running tests.
site_dir: build/site
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}
nav:
  - Start:
      - index.md
      - tutorial.md
      - glossary.md
  - Train:
      - training.md
      - experiments.md
      - agents.md
      - environments.md
      - boostapr.md
      - coffee.md
      - models.md
      - gpus.md
      - scaling.md
      - report.md
  - Evaluate and use:
      - evaluation.md
      - fix.md
      - python.md
      - gym.md
      - api.md
  - Tasks and tests:
      - task-sets.md
      - repository.md
      - test-selection.md
      - histories.md
      - sandbox.md
      - warm-pytest.md
      - shortcuts.md
  - Clusters:
      - cluster.md
      - kubernetes.md
  - Reference:
      - recipes.md
      - formats.md
      - results.md
      - performance.md
      - architecture.md
