load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

# The tables of CUDA's and NCCL's functions. Both libraries are loaded at run time.

cc_library(
    name = "driver",
    srcs = [
        "driver.cc",
        "virtual_range.cc",
    ],
    hdrs = [
        "driver.h",
        "virtual_range.h",
    ],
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

cc_test(
    name = "symbols_test",
    srcs = ["symbols_test.cc"],
    data = [
        "@conda//:libcuda_stub.so",
        "@conda//:libnccl.so.2",
    ],
    tags = ["one-thread"],
    deps = [
        ":nccl",
        "@conda//:fmt",
        "@conda//:gtest",
    ],
)
