load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

package(default_visibility = [
    "//daemon:__pkg__",
    "//daemon/engine/net:__pkg__",
])

cc_library(
    name = "kernel",
    srcs = ["kernel.cc"],
    hdrs = ["kernel.h"],
    # These let the general kernel's selects vectorize. Neither changes a result.
    copts = [
        "-fno-trapping-math",
        "-fvect-cost-model=dynamic",
    ],
    # The instruction sets left out add nothing that the kernels use.
    defines = ["HWY_DISABLED_TARGETS=HWY_SSSE3+HWY_AVX3_DL+HWY_AVX3_ZEN4+HWY_AVX3_SPR+HWY_AVX10_2"],
    textual_hdrs = [
        "fused_kernel-inl.h",
        "general_kernel-inl.h",
        "kernel.cc",
    ],
    deps = [
        "//base",
        "//daemon/engine:numerics",
        "@conda//:highway",
    ],
)

cc_library(
    name = "cpu_budget",
    srcs = ["cpu_budget.cc"],
    hdrs = ["cpu_budget.h"],
    deps = ["@conda//:abseil"],
)

cc_library(
    name = "host",
    srcs = [
        "courtesy.h",
        "host_engine.cc",
        "step.cc",
        "step.h",
    ],
    hdrs = ["host_engine.h"],
    deps = [
        ":kernel",
        "//base",
        "//daemon/engine:numerics",
        "//daemon/plan",
    ],
)

cc_test(
    name = "kernel_test",
    srcs = ["kernel_test.cc"],
    tags = ["one-thread"],
    deps = [
        ":kernel",
        "//tests/support:reference",
        "@conda//:fmt",
        "@conda//:gtest",
    ],
)

cc_test(
    name = "cpu_budget_test",
    srcs = ["cpu_budget_test.cc"],
    tags = ["one-thread"],
    deps = [
        ":cpu_budget",
        "@conda//:gtest",
    ],
)

cc_test(
    name = "host_engine_test",
    srcs = ["host_engine_test.cc"],
    tags = ["one-thread"],
    deps = [
        ":host",
        "@conda//:fmt",
        "@conda//:gtest",
    ],
)

filegroup(
    name = "sources",
    srcs = [
        "courtesy.h",
        "host_engine.cc",
        "host_engine.h",
        "kernel.h",
        "step.cc",
        "step.h",
    ],
    visibility = ["//tests/fuzz:__pkg__"],
)
