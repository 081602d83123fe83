// Turns C++ functions into Python's functions and methods, with positional arguments only.
#pragma once

#include <cstdint>
#include <new>
#include <tuple>
#include <type_traits>
#include <utility>

#include "client/python/module/python.h"

namespace gradbus::python {

// Converts an argument. A `const char*` takes bytes or None, and another pointer takes an address.
template <class T>
T FromPython(PyObject* object) {
  const auto checked = [](auto value) {
    if (value == static_cast<decltype(value)>(-1) && PyErr_Occurred()) throw PythonError();
    return value;
  };
  if constexpr (std::same_as<T, PyObject*>) {
    return object;
  } else if constexpr (std::same_as<T, bool>) {
    return checked(PyObject_IsTrue(object)) != 0;
  } else if constexpr (std::same_as<T, double>) {
    return checked(PyFloat_AsDouble(object));
  } else if constexpr (std::same_as<T, const char*>) {
    const char* text = object == Py_None ? nullptr : PyBytes_AsString(object);
    if (PyErr_Occurred()) throw PythonError();
    return text;
  } else if constexpr (std::is_pointer_v<T>) {
    void* const address = PyLong_AsVoidPtr(object);
    if (address == nullptr && PyErr_Occurred()) throw PythonError();
    return static_cast<T>(address);
  } else if constexpr (std::same_as<T, uint64_t>) {
    return checked(PyLong_AsUnsignedLongLong(object));
  } else {
    const int64_t number = checked(PyLong_AsLongLong(object));
    if (std::in_range<T>(number)) return static_cast<T>(number);
    PyErr_Format(PyExc_OverflowError, "%R is out of range", object);
    throw PythonError();
  }
}

// Runs the body of a function that Python has called, and returns its result or sets its error.
template <class Body>
PyObject* ReturnToPython(Body body) {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return Py_NewRef(Py_None);
    } else {
      return ToPython(body()).Release();
    }
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

namespace binding_internal {

template <class... Parameters, class Function>
PyObject* Invoke(Function function, PyObject* const* arguments, Py_ssize_t count) {
  if (std::cmp_not_equal(count, sizeof...(Parameters))) {
    return PyErr_Format(PyExc_TypeError, "expected %zu arguments, but got %zd",
                        sizeof...(Parameters), count);
  }
  const auto call = [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    // Braces convert the arguments in order.
    return std::apply(function,
                      std::tuple<Parameters...>{FromPython<Parameters>(arguments[kIndices])...});
  };
  return ReturnToPython([&] { return call(std::index_sequence_for<Parameters...>()); });
}

template <class Result, class... Parameters>
PyObject* Dispatch(Result (*function)(Parameters...), PyObject*, PyObject* const* arguments,
                   Py_ssize_t count) {
  return Invoke<Parameters...>(function, arguments, count);
}

template <class Result, class Class, class... Parameters>
PyObject* Dispatch(Result (*function)(Class&, Parameters...), PyObject* self,
                   PyObject* const* arguments, Py_ssize_t count) {
  return Invoke<Parameters...>(
      [&](Parameters... values) { return function(Class::Of(self), values...); }, arguments, count);
}

template <class Result, class Class, class... Parameters>
PyObject* Dispatch(Result (Class::*method)(Parameters...), PyObject* self,
                   PyObject* const* arguments, Py_ssize_t count) {
  return Invoke<Parameters...>(
      [&](Parameters... values) { return (Class::Of(self).*method)(values...); }, arguments, count);
}

template <class Result, class Class>
PyObject* Dispatch(Result (Class::*method)() const, PyObject* self, PyObject* const* arguments,
                   Py_ssize_t count) {
  return Invoke<>([&] { return (Class::Of(self).*method)(); }, arguments, count);
}

template <auto kFunction>
PyObject* Entry(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return Dispatch(kFunction, self, arguments, count);
}

}  // namespace binding_internal

// Describes a function to Python. A member function, or one whose first parameter is a reference,
// gets `Class::Of(self)` there. _C.pyi documents them all.
template <auto kFunction>
PyMethodDef Bind(const char* name) {
  const auto entry = reinterpret_cast<void (*)()>(&binding_internal::Entry<kFunction>);
  return {name, reinterpret_cast<PyCFunction>(entry), METH_FASTCALL, nullptr};
}

template <class Pointer>
PyType_Slot Slot(int number, Pointer* pointer) {
  return {number, reinterpret_cast<void*>(pointer)};
}

// Adds a class to the module, which Python classes may derive from. It lives as long as the
// process.
inline PyTypeObject* AddClass(PyObject* module, const char* name, int size, PyType_Slot* slots) {
  PyType_Spec spec = {name, size, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  auto* const type = reinterpret_cast<PyTypeObject*>(Ref::Steal(PyType_FromSpec(&spec)).Release());
  if (PyModule_AddType(module, type) != 0) throw PythonError();
  return type;
}

// The last step of a class's tp_dealloc.
inline void FreeInstance(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

}  // namespace gradbus::python
