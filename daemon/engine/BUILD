load("@rules_cc//cc:defs.bzl", "cc_library")

# The interfaces that the engines implement.
cc_library(
    name = "engine",
    hdrs = glob(["*.h"]),
    visibility = [
        ":__subpackages__",
        "//daemon/cluster:__pkg__",
        "//daemon/queue:__pkg__",
    ],
    deps = [
        "//base",
        "//plan",
    ],
)

exports_files(glob(["*.h"]))

filegroup(
    name = "engine.files",
    srcs = glob(["*.h"]),
    visibility = ["//tests/fuzz:__pkg__"],
)
