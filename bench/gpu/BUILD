load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "gpu_worker",
    srcs = ["gpu_worker.cc"],
    deps = [
        "//bench:harness",
        "//client",
        "//gpu:nccl",
        "//tests/gpu:cuda",
    ],
)
