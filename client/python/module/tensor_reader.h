// Describes PyTorch's plain tensors without running Python, and without linking PyTorch.
#pragma once

#include "client/python/module/python.h"

namespace gradbus::python {

// Adds the function tensor_reader.
void AddTensorReader(PyObject* module);

}  // namespace gradbus::python
