load("//tools/bazel:unity.bzl", "unity")

# How daemons prove to each other who they are. OpenSSL does the cryptography.
unity(
    name = "auth",
    visibility = ["//daemon:__subpackages__"],
    deps = [
        "//base",
        "@conda//:openssl",
    ],
)
