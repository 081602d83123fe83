load("@rules_cc//cc:defs.bzl", "cc_library")

HEADERS = [
    "cluster.h",
    "interface.h",
    "options.h",
]

cc_library(
    name = "cluster",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = HEADERS,
    ),
    hdrs = HEADERS,
    visibility = ["//daemon:__pkg__"],
    deps = [
        "//base",
        "//daemon:loop",
        "//daemon/plan",
        "//daemon/queue",
        "//proto:peer",
    ],
)
