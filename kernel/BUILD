load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/bazel:unity.bzl", "unit_test")

package(default_visibility = [
    "//client:__pkg__",
    "//daemon:__subpackages__",
    "//tests/fuzz:__pkg__",
])

cc_library(
    name = "numerics",
    hdrs = ["numerics.h"],
    deps = ["//base"],
)

# These use only Highway's headers, so that the client library needs no other library.
[
    cc_library(
        name = name,
        srcs = ["kernel.cc"],
        hdrs = ["kernel.h"],
        # These let the general kernel's selects vectorize. Neither changes a result.
        copts = [
            "-fno-trapping-math",
            "-fvect-cost-model=dynamic",
        ],
        defines = defines,
        # The instruction sets left out add little that the kernels use.
        local_defines = ["HWY_DISABLED_TARGETS=HWY_SSSE3+HWY_SSE4+HWY_AVX3_DL+HWY_AVX3_ZEN4+HWY_AVX3_SPR+HWY_AVX10_2"],
        textual_hdrs = [
            "fused_kernel-inl.h",
            "general_kernel-inl.h",
            "kernel.cc",
        ],
        deps = [
            ":numerics",
            "//base",
        ],
    )
    for name, defines in {
        "kernel": [],
        "kernel_without_casts": ["GRADBUS_KERNEL_WITHOUT_CASTS"],
    }.items()
]

unit_test(
    name = "kernel_test",
    deps = [
        ":kernel",
        "//tests/support:reference",
    ],
)

exports_files([
    "kernel.h",
    "numerics.h",
])
