load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tools/bazel:unity.bzl", "unity")

# A simulated CUDA driver and NCCL, in one library. Tests put it where the real ones would be found,
# so the product has no test hooks. It never ships and is never timed.
unity(
    name = "libcuda.so.1",
    testonly = True,
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    apart = ["kernels.cc"],
    linkopts = [
        "-pthread",
        "-Wl,-soname,libcuda.so.1",
    ],
    linkshared = True,
    rule = cc_binary,
    visibility = ["//tests:__subpackages__"],
    deps = ["//daemon/engine/cuda/kernels:kernel_body"],
)

# The same under NCCL's and NVML's names: symbols that are looked up in one of these are found in
# what it needs.
[cc_binary(
    name = name,
    testonly = True,
    additional_linker_inputs = [":libcuda.so.1"],
    linkopts = [
        "-Wl,-soname,%s,--no-as-needed" % name,
        "$(location :libcuda.so.1)",
    ],
    linkshared = True,
    visibility = ["//tests:__subpackages__"],
) for name in [
    "libnccl.so.2",
    "libnvidia-ml.so.1",
]]
