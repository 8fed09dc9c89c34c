# The tools come from the `dev` extra, so a commit is checked with the versions that CI has.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: ruff check --fix
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        types_or: [python, pyi]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: \.(c|cc|h|cu|cuh)$
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^jax_ext/
        pass_filenames: false
      - id: layers
        name: layers
        entry: lint-imports
        language: system
        files: ^jax_ext/
        pass_filenames: false
