exports_files(["python_module.map"])
