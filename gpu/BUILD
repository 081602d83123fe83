load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unit_test", "unity")

# The tables of CUDA's and NCCL's functions. Both libraries are loaded at run time.

unity(
    name = "driver",
    exclude = ["nccl.*"],
    linkopts = ["-ldl"],
    visibility = [
        "//cli:__pkg__",
        "//client:__pkg__",
        "//daemon:__pkg__",
        "//daemon/engine/cuda:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = ["//base"],
)

cc_library(
    name = "nccl",
    srcs = ["nccl.cc"],
    hdrs = ["nccl.h"],
    visibility = [
        "//bench:__subpackages__",
        "//daemon:__pkg__",
        "//daemon/engine/cuda:__pkg__",
    ],
    deps = [":driver"],
)

unit_test(
    name = "symbols_test",
    data = [
        "@conda//:libcuda_stub.so",
        "@conda//:libnccl.so.2",
    ],
    deps = [":nccl"],
)
