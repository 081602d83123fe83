load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unit_test", "unity")

cc_library(
    name = "multi_gpu_plan",
    srcs = [
        "multi_gpu_plan.cc",
        "peer/peer_plan.cc",
    ],
    hdrs = [
        "multi_gpu_plan.h",
        "peer/peer_plan.h",
    ],
    deps = [
        "//daemon/engine/cuda/kernels:kernel_body",
        "//plan",
    ],
)

unit_test(
    name = "multi_gpu_plan_test",
    deps = [":multi_gpu_plan"],
)

unity(
    name = "cuda",
    hdrs = [
        "cuda_engine.h",
        "options.h",
    ],
    exclude = [
        "multi_gpu_plan.*",
        "peer/peer_plan.*",
    ],
    visibility = ["//daemon:__subpackages__"],
    deps = [
        ":multi_gpu_plan",
        "//base",
        "//daemon/engine",
        "//daemon/engine/cuda/kernels:kernel_body",
        "//daemon/engine/cuda/kernels:module",
        "//daemon/loop",
        "//gpu:driver",
        "//gpu:nccl",
    ],
)
