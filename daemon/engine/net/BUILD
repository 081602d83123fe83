load("//tools/bazel:unity.bzl", "unity")

# Operations across nodes. UCX is loaded at run time.
unity(
    name = "net",
    linkopts = ["-ldl"],
    visibility = [
        "//daemon:__pkg__",
        "//tests/scale:__pkg__",
    ],
    deps = [
        "//base",
        "//daemon/auth",
        "//daemon/engine",
        "//daemon/engine/host",
        "//daemon/loop",
        "//kernel",
        "//kernel:numerics",
    ],
)
