load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load("//tools/bazel:unity.bzl", "unity")

cc_library(
    name = "cuda",
    srcs = ["cuda.cc"],
    hdrs = ["cuda.h"],
    visibility = ["//bench:__subpackages__"],
    deps = ["//gpu:driver"],
)

# A stand-in for PyTorch's allocator, whose imports are bound lazily in one build, and in the other
# at once and read-only.
[cc_binary(
    name = name,
    testonly = True,
    srcs = ["caching_allocator.cc"],
    additional_linker_inputs = ["//tests/sim:libcuda.so.1"],
    linkopts = [
        "-Wl,-soname,%s,-z,relro,-z,%s" % (name, binding),
        "$(location //tests/sim:libcuda.so.1)",
    ],
    linkshared = True,
) for name, binding in [
    ("libc10_cuda.so", "lazy"),
    ("libbound_at_once.so", "now"),
]]

# Runs on the simulated driver, or with GRADBUS_TEST_GPU=real on the machine's.
unity(
    name = "gpu_test",
    timeout = "long",
    srcs = glob(["*_test.cc"]) + [
        "fixture.cc",
        "fixture.h",
    ],
    data = [
        ":libbound_at_once.so",
        ":libc10_cuda.so",
        "//tests/sim:libcuda.so.1",
    ],
    rule = cc_test,
    shard_count = 6,
    deps = [
        ":cuda",
        "//tests/support:node",
        "//tests/support:overflow_cases",
        "//tests/support:random_ops",
        "@conda//:abseil",
    ],
)
