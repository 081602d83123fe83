load("@rules_cc//cc:defs.bzl", "cc_test")

# End-to-end tests, each with a real daemon. Unit tests lie beside their code.
[
    cc_test(
        name = name,
        srcs = [name + ".cc"],
        deps = ["//tests/support:node"] + deps,
    )
    for name, deps in {
        "arguments_test": [],
        "exchange_test": [],
        "failure_test": [],
        "fence_test": [],
        "isolation_test": ["//tests/support:raw_client"],
        "messages_test": [],
        "nodes_test": [],
        "operations_test": ["//tests/support:random_ops"],
        "overflow_test": ["//tests/support:overflow_cases"],
        "protocol_test": ["//tests/support:raw_client"],
        "recovery_test": [],
        "snapshots_test": [],
    }.items()
]
