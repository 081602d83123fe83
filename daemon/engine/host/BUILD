load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unit_test", "unity")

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

unity(
    name = "host",
    exclude = [
        "*kernel*",
        "cpu_budget.*",
    ],
    deps = [
        ":kernel",
        "//base",
        "//daemon/engine",
    ],
)

unit_test(
    name = "kernel_test",
    deps = [
        ":kernel",
        "//tests/support:reference",
    ],
)

unit_test(
    name = "cpu_budget_test",
    deps = [":cpu_budget"],
)

unit_test(
    name = "host_engine_test",
    deps = [":host"],
)

exports_files(
    ["kernel.h"],
    visibility = ["//tests/fuzz:__pkg__"],
)
