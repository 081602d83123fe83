load("//tools/bazel:python_module.bzl", "python_module")

python_module(
    name = "_C",
    deps = ["@conda//:dlpack"],
)
