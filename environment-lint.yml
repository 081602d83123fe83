# The linters of C++, Starlark and shell, and Clang, which also builds the fuzzers.
name: gradbus-lint
channels:
  - conda-forge
dependencies:
  - buildifier=8.5.1
  - clang-22=22.1.0
  - clang-format=22.1.0
  - clang-tools=22.1.0
  - shellcheck=0.11.0
