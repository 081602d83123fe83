load("@rules_cc//cc:defs.bzl", "cc_library")

# The kernels as plain C++.
cc_library(
    name = "kernel_body",
    hdrs = glob(["*.h"]),
    visibility = [
        "//daemon/engine/cuda:__pkg__",
        "//tests/sim:__pkg__",
    ],
    deps = [
        "//base",
        "//kernel:numerics",
    ],
)

# Machine code runs on later GPUs of its generation. Newer generations compile the PTX.
genrule(
    name = "compile_kernels",
    srcs = glob(["*.h"]) + [
        "kernels.cu",
        "//base:types.h",
        "//kernel:numerics.h",
    ],
    outs = ["compiled.fatbin"],
    cmd = " ".join([
        "$(location @conda//:nvcc) --fatbin --threads 2 -std=c++20 -I. --expt-relaxed-constexpr",
        "-fmad=false -Werror all-warnings -Xptxas --warn-on-spills,--warning-as-error",
        "-gencode arch=compute_80,code=[sm_80,sm_90,sm_100,sm_120,compute_80]",
        "-o $@ $(location kernels.cu)",
    ]),
    tools = ["@conda//:nvcc"],
)

# As a tool, the module is compiled once for all the sanitizers' configurations.
genrule(
    name = "kernels",
    outs = ["kernels.fatbin"],
    cmd = "cp $(location compiled.fatbin) $@",
    tools = ["compiled.fatbin"],
)

cc_library(
    name = "module",
    srcs = ["module.S"],
    additional_compiler_inputs = ["kernels.fatbin"],
    copts = ["-Wa,-I$(GENDIR)"],
    visibility = ["//daemon/engine/cuda:__pkg__"],
)
