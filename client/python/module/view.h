// The class View, which says where an array's elements lie and keeps them alive.
//
// This module describes contiguous buffers and plain tensors itself. Python's subclasses describe
// the rest, and know how to copy what is not contiguous.
#pragma once

#include <cstdint>

#include "client/python/module/python.h"

namespace gradbus::python {

struct View {
  PyObject header;
  PyObject* owner;
  void* address;
  uint64_t count;
  uint64_t rows;   // Chunks are whole rows.
  uint32_t dtype;  // A gradbus_dtype.
  bool on_gpu;
  bool readonly;
  bool contiguous;
};

bool IsView(PyObject* object);

// A reference to a View, or to none.
class ViewRef {
 public:
  ViewRef() = default;

  // Returns a writable view of contiguous host memory, whose other fields are zero.
  static ViewRef New(Ref owner);
  // Describes any array, or returns no view for None. Work on `stream` may then use its memory.
  static ViewRef Of(PyObject* array, void* stream);

  View* operator->() const { return reinterpret_cast<View*>(ref_.get()); }
  explicit operator bool() const { return static_cast<bool>(ref_); }
  const Ref& ref() const { return ref_; }
  uint64_t count() const { return ref_ ? (*this)->count : 0; }
  void* address() const { return ref_ ? (*this)->address : nullptr; }

 private:
  explicit ViewRef(Ref ref) : ref_(std::move(ref)) {}

  Ref ref_;
};

// Adds View, and the functions with which its subclasses read and copy arrays.
void AddViews(PyObject* module);

}  // namespace gradbus::python
