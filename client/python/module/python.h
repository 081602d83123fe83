// C++ helpers over Python's stable ABI: references, errors, calls, and the interpreter lock.
//
// All of the module runs with the GIL held, except within WithoutGil(). The GIL is therefore the
// lock of its state, and that state may change across any call into Python or any last release of
// a reference.
#pragma once

#include <Python.h>
#include <structmember.h>
#include <unistd.h>

// Python 3.10 has these functions too, but only 3.11 declares them for the stable ABI.
#pragma push_macro("Py_LIMITED_API")
#undef Py_LIMITED_API
#undef Py_BUFFER_H
#include <pybuffer.h>
#pragma pop_macro("Py_LIMITED_API")

#include <concepts>
#include <exception>
#include <string_view>
#include <utility>

namespace gradbus::python {

// Thrown once a Python exception is set, to carry it to the function that Python has called.
struct PythonError : std::exception {};

// Owns one reference to an object, or none.
class Ref {
 public:
  Ref() = default;
  Ref(const Ref& other) : object_(Py_XNewRef(other.object_)) {}
  Ref(Ref&& other) noexcept : object_(other.Release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  // These take what a function of Python's has returned, and throw if that is NULL.
  static Ref Steal(PyObject* object) {
    if (object == nullptr) throw PythonError();
    Ref ref;
    ref.object_ = object;
    return ref;
  }
  static Ref Borrow(PyObject* object) { return Steal(Py_XNewRef(object)); }

  PyObject* get() const { return object_; }
  PyObject* Release() { return std::exchange(object_, nullptr); }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  PyObject* object_ = nullptr;
};

// Runs C code of Python's that may take the GIL. At exit Python ends a daemon thread that does so,
// by unwinding its stack. Destructors must not run without the GIL, so the thread stops here.
template <class Body>
auto StoppingAtExit(Body body) {
  try {
    return body();
  } catch (...) {
    for (;;) pause();
  }
}

// Lets other threads run Python meanwhile. `body` must not throw, and must return a value.
template <class Body>
auto WithoutGil(Body body) {
  PyThreadState* const state = PyEval_SaveThread();
  const auto result = body();
  StoppingAtExit([&] { PyEval_RestoreThread(state); });
  return result;
}

// An empty reference and NULL become None.
inline Ref ToPython(PyObject* object) { return Ref::Borrow(object != nullptr ? object : Py_None); }
inline Ref ToPython(Ref ref) { return ref ? std::move(ref) : Ref::Borrow(Py_None); }
inline Ref ToPython(double number) { return Ref::Steal(PyFloat_FromDouble(number)); }
inline Ref ToPython(std::string_view text) {
  return Ref::Steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}
template <std::integral Integer>
Ref ToPython(Integer number) {
  if constexpr (std::same_as<Integer, bool>) {
    return Ref::Borrow(number ? Py_True : Py_False);
  } else if constexpr (std::signed_integral<Integer>) {
    return Ref::Steal(PyLong_FromLongLong(number));
  } else {
    return Ref::Steal(PyLong_FromUnsignedLongLong(number));
  }
}

template <class... Items>
Ref Tuple(const Items&... items) {
  return Ref::Steal(PyTuple_Pack(sizeof...(items), ToPython(items).get()...));
}

inline Ref NewList() { return Ref::Steal(PyList_New(0)); }

template <class Item>
void Append(const Ref& list, const Item& item) {
  if (PyList_Append(list.get(), ToPython(item).get()) != 0) throw PythonError();
}

template <class Range>
Ref TupleOf(const Range& items) {
  const Ref list = NewList();
  for (const auto& item : items) Append(list, item);
  return Ref::Steal(PyList_AsTuple(list.get()));
}

inline Ref Attribute(PyObject* object, const char* name) {
  return Ref::Steal(PyObject_GetAttrString(object, name));
}

// Returns an attribute of one of the package's Python modules.
inline Ref Import(const char* module, const char* name) {
  return Attribute(Ref::Steal(PyImport_ImportModule(module)).get(), name);
}

template <class... Arguments>
Ref Call(const Ref& function, const Arguments&... arguments) {
  const auto call = [&](const auto&... objects) {
    return StoppingAtExit(
        [&] { return PyObject_CallFunctionObjArgs(function.get(), objects.get()..., nullptr); });
  };
  return Ref::Steal(call(ToPython(arguments)...));
}

[[noreturn]] inline void Raise(const Ref& exception) {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception.get())), exception.get());
  throw PythonError();
}

// The entries of a list or a tuple. Any other object counts as a list of itself.
class Items {
 public:
  explicit Items(PyObject* object)
      : object_(object), is_list_(PyList_Check(object)), is_tuple_(PyTuple_Check(object)) {}

  bool is_sequence() const { return is_list_ || is_tuple_; }
  Py_ssize_t size() const { return is_sequence() ? Py_SIZE(object_) : 1; }
  Ref operator[](Py_ssize_t index) const {
    if (!is_sequence()) return Ref::Borrow(object_);
    return Ref::Borrow((is_list_ ? PyList_GetItem : PyTuple_GetItem)(object_, index));
  }

 private:
  PyObject* object_;
  bool is_list_;
  bool is_tuple_;
};

}  // namespace gradbus::python
