load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load("//tools/bazel:unity.bzl", "unity")

cc_library(
    name = "cuda",
    srcs = ["cuda.cc"],
    hdrs = ["cuda.h"],
    visibility = ["//bench:__subpackages__"],
    deps = ["//gpu:driver"],
)

# Runs on the simulated driver, or with GRADBUS_TEST_GPU=real on the machine's.
unity(
    name = "gpu_test",
    timeout = "long",
    srcs = glob(["*_test.cc"]) + [
        "fixture.cc",
        "fixture.h",
    ],
    data = ["//tests/sim:libcuda.so.1"],
    rule = cc_test,
    shard_count = 2,
    deps = [
        ":cuda",
        "//tests/support:node",
        "//tests/support:trial",
        "@conda//:abseil",
    ],
)
