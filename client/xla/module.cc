// The Python module gradbus._xla, which lends groups to the handlers and gives those to JAX.
#include <Python.h>

#include <array>
#include <new>

#include "client/xla/handlers.h"
#include "client/xla/interpreter.h"
#include "client/xla/lent_group.h"

namespace gradbus::ffi {
namespace {

PyObject* PyLend(PyObject*, PyObject* address) {
  auto* group = static_cast<gradbus_group*>(PyLong_AsVoidPtr(address));
  if (PyErr_Occurred() != nullptr) return nullptr;
  try {
    return PyLong_FromLong(LentGroup::Add(group));
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyObject* PyLeave(PyObject*, PyObject* group) {
  const int64_t id = PyLong_AsLong(group);
  if (PyErr_Occurred() != nullptr) return nullptr;
  PyThreadState* const thread = PyEval_SaveThread();
  LentGroup::Leave(id);
  PyEval_RestoreThread(thread);
  return Py_BuildValue("");
}

PyObject* PyOnFailure(PyObject*, PyObject* callback) {
  SetFailureCallback(callback);
  return Py_BuildValue("");
}

PyObject* PyHandlers(PyObject*, PyObject*) {
  const auto capsule = [](XLA_FFI_Handler* handler) {
    return PyCapsule_New(reinterpret_cast<void*>(handler), nullptr, nullptr);
  };
  return Py_BuildValue("{sNsN}", "cpu", capsule(HostCollective), "CUDA", capsule(GpuCollective));
}

std::array<PyMethodDef, 5> module_functions = {{
    {"lend", PyLend, METH_O, nullptr},
    {"leave", PyLeave, METH_O, nullptr},
    {"on_failure", PyOnFailure, METH_O, nullptr},
    {"handlers", PyHandlers, METH_NOARGS, nullptr},
    {},
}};

PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT, "gradbus._xla", nullptr, -1, module_functions.data(), {}, {}, {}, {}};

}  // namespace
}  // namespace gradbus::ffi

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python derives the name from the module's.
PyMODINIT_FUNC PyInit__xla() { return PyModule_Create(&gradbus::ffi::module_definition); }
