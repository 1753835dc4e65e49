# `pre-commit install` makes each commit run the checks of `make lint`, with the versions in constraints.txt.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
        always_run: true
