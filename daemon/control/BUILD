load("//tools/bazel:unity.bzl", "unity")

unity(
    name = "control",
    apart = ["service.cc"],
    linkopts = ["-lgrpc++_reflection"],
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//proto:control",
        "//proto:health",
        "//shm:endpoint",
    ],
)
