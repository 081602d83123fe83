load("//tools/bazel:python_module.bzl", "python_module")

# The handlers through which XLA runs the collectives of gradbus.jax.
python_module(
    name = "_xla",
    deps = ["@conda//:xla_ffi"],
)
