# What `./dev build` lays out under build/.
filegroup(
    name = "product",
    srcs = [
        "//cli:gradbus",
        "//client:libgradbus.so",
        "//client/xla:_xla.abi3.so",
        "//daemon:gradbusd",
    ],
)
