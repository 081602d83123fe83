load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

cc_library(
    name = "harness",
    hdrs = ["harness.h"],
    visibility = [":__subpackages__"],
)

[
    cc_binary(
        name = name,
        srcs = [name + ".cc"],
        copts = ["-O3"],
        linkopts = ["-pthread"],
        deps = [":harness"] + deps,
    )
    for name, deps in {
        "gradbus_worker": ["//client"],
        "limit": [],
        "load_worker": ["//client"],
        "mpi_worker": ["@conda//:mpi"],
    }.items()
]

filegroup(
    name = "programs",
    srcs = [
        ":gradbus_worker",
        ":limit",
        ":load_worker",
        ":mpi_worker",
    ],
)
