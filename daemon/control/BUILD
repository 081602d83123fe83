load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "control",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    linkopts = ["-lgrpc++_reflection"],
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//proto:control",
        "//proto:health",
        "//shm:endpoint",
    ],
)
