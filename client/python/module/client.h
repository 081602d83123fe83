// The functions of gradbus.h that take no group. Python holds a client as its address.
#pragma once

#include "client/python/module/python.h"

namespace gradbus::python {

// Adds those functions, and the class Memory.
void AddClient(PyObject* module);

}  // namespace gradbus::python
