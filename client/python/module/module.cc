// The module gradbus._C, which binds gradbus.h. It uses only Python's stable ABI and links no
// framework, so that one build serves every version of them.

#include <gradbus.h>

#include "client/python/module/binding.h"
#include "client/python/module/client.h"
#include "client/python/module/dtypes.h"
#include "client/python/module/handle.h"
#include "client/python/module/tensor_reader.h"
#include "client/python/module/view.h"

namespace gradbus::python {
namespace {

void AddConstants(PyObject* module) {
  const auto add = [&](const char* name, const auto& value) {
    if (PyModule_AddObjectRef(module, name, ToPython(value).get()) != 0) throw PythonError();
  };
  const Ref dtypes = NewList();
  for (const DType& dtype : kDTypes) Append(dtypes, Tuple(dtype.name, dtype.size));
  add("DTYPES", dtypes);
  add("VERSION", gradbus_version());
  add("ALL_REDUCE", int{GRADBUS_ALL_REDUCE});
  add("REDUCE_SCATTER", int{GRADBUS_REDUCE_SCATTER});
  add("ALL_GATHER", int{GRADBUS_ALL_GATHER});
  add("BROADCAST", int{GRADBUS_BROADCAST});
  add("SEND", int{GRADBUS_SEND});
  add("RECV", int{GRADBUS_RECV});
  add("ANY_SOURCE", GRADBUS_ANY_SOURCE);
  add("FOREVER", GRADBUS_FOREVER);
  add("EXIT_UNREPORTED_FAILURE", GRADBUS_EXIT_UNREPORTED_FAILURE);
}

Ref CreateModule() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                                   "gradbus._C",
                                   nullptr,
                                   -1,
                                   nullptr,
                                   nullptr,
                                   nullptr,
                                   nullptr,
                                   nullptr};
  Ref module = Ref::Steal(PyModule_Create(&definition));
  for (const auto add : {AddConstants, AddClient, AddViews, AddTensorReader, AddHandle})
    add(module.get());
  return module;
}

}  // namespace
}  // namespace gradbus::python

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python derives the name from the module's.
PyMODINIT_FUNC PyInit__C() {
  return gradbus::python::ReturnToPython(gradbus::python::CreateModule);
}
