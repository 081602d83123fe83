# What `./dev build` lays out under build/.
filegroup(
    name = "product",
    srcs = [
        "//cli:gradbus",
        "//client:libgradbus.so",
        "//client/python/module:_C.abi3.so",
        "//client/xla:_xla.abi3.so",
        "//daemon:gradbusd",
    ],
)
