load("//tools/bazel:unity.bzl", "unity")

# How the event loop waits for descriptors, and how work passes between it and other threads.
unity(
    name = "loop",
    visibility = ["//daemon:__subpackages__"],
    deps = ["//base"],
)
