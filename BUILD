# What `./dev build` lays out under build/.
filegroup(
    name = "product",
    srcs = [
        "//cli:gradbus",
        "//client:libgradbus.so",
        "//daemon:gradbusd",
    ],
)
